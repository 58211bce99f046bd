"""`make soak`: the Trainer example on 2 nodes with 2 processes each, one of which is drained.

PyTorch takes 6 GB, so the pods mount one installation from this machine instead of an image.
"""

import os
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

from airflow_provider_kinetic import Data
from dev.stack import wait_for
from tests.examples import DAGS
from tests.resuming import (
    IN_MID_EPOCH,
    SLOWED,
    assert_same_weights,
    example_function,
    safetensors_values,
)

CORPUS = DAGS / "trainer" / "timetable.txt"


def install(packages):
    command = [find_uv_bin(), "pip", "install", "--quiet", "--python", sys.executable]
    requirements = DAGS / "trainer" / "requirements.txt"
    subprocess.run([*command, "--target", packages, "-r", requirements], check=True)


def on_separate_nodes(packages):
    ours = {"matchLabels": {"app.kubernetes.io/managed-by": "airflow-provider-kinetic"}}
    apart = [{"labelSelector": ours, "topologyKey": "kubernetes.io/hostname"}]
    return {
        "spec": {
            "affinity": {
                "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}
            },
            "volumes": [{"name": "packages", "hostPath": {"path": str(packages)}}],
            "containers": [{"volumeMounts": [{"name": "packages", "mountPath": "/packages"}]}],
        }
    }


def test_trainer_ends_with_the_same_weights_after_a_node_is_drained(
    jobs, namespace, storage, tmp_path
):
    install(packages := Path(os.environ["KINETIC_TESTBED"], "trainer-packages"))
    build = [sys.executable, DAGS.parent / "tests" / "tiny_llama.py", tmp_path / "llama", CORPUS]
    env = os.environ | {"PYTHONPATH": str(packages), "PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run(build, env=env, check=True)
    function = example_function("trainer/trainer_lora.py", "fine_tune")
    arguments = Data(tmp_path / "llama"), Data(CORPUS), 1
    options = {
        "hosts": 2,
        "processes": 2,
        "env_vars": {"PYTHONPATH": "/packages", "HF_HUB_OFFLINE": "1"},
        "pod_override": on_separate_nodes(packages),
    }
    expected = jobs.run(function, *arguments, **options)

    job = jobs.start(SLOWED, "pytorch", function, *arguments, **options)
    with jobs.watching(job) as result:
        wait_for("the fifth step", lambda: any(IN_MID_EPOCH in t for t in jobs.lines), timeout=600)
        pod = namespace.pod(job.files.job_id)
        namespace.drain(pod["spec"]["nodeName"])
        value = result()
    print(*jobs.notes, *(line for line in jobs.lines if "ommit" in line), sep="\n")
    assert any("was preempted (its pod was evicted)" in note for note in jobs.notes)
    assert 5 <= job.files.activity(2).restored["loss"] < 25

    def weights(result):
        key = f"{result['adapter'].removeprefix('gs://jobs/')}/adapter_model.safetensors"
        return safetensors_values(storage.bucket.read(key))

    assert_same_weights(weights(value), weights(expected))
