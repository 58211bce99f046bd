"""Pods on a real MinIO, in a namespace under Pod Security `restricted`."""

import asyncio
import hashlib
import json
import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.core.reports import differences
from airflow_provider_kinetic.core.reports.provenance import JobProvenance
from airflow_provider_kinetic.exceptions import ConfigurationError
from dev.runs import Run
from dev.stack import wait_for
from tests.cluster import cluster, images
from tests.cluster.obedient import default_connection_changed, job_id_of
from tests.examples import TINY_GEMMA_PARAMS, assert_learned
from tests.recorded_paths import LOAD, TRAIN
from tests.sizes import TINY_MODEL_ENV

RESUMES = """
    import getpass, importlib.util, os, pathlib, time
    import airflow_provider_kinetic as kinetic
    def main(corpus):
        import six
        notes = kinetic.output_dir() / "notes"
        if not notes.exists():
            notes.write_text(pathlib.Path(corpus, "text").read_text())
            kinetic.commit()
            print("committed")
            time.sleep(600)
        for folder in (pathlib.Path.home() / ".cache", pathlib.Path("/tmp")):
            (folder / "file").write_text("writable")
        is_read_only = bool(os.statvfs("/").f_flag & os.ST_RDONLY)
        installed = [path.name for path in pathlib.Path("/var/lib/kinetic").glob("*/*.dist-info")]
        return notes, [os.getuid(), getpass.getuser(), is_read_only], " ".join(installed)
"""


@pytest.fixture
def restricted(namespace, s3_fields):
    """Lock the namespace down, and return the connection's fields that the docs give for that."""
    page = (cluster.ROOT / "docs/reference/connection.md").read_text()
    documented = json.loads(re.search(r"(?s)## Pod Security.*?```json\n(.*?)```", page)[1])
    label = "pod-security.kubernetes.io/enforce"
    namespace.kubectl("label", "namespace", namespace.name, f"{label}=restricted")
    yield s3_fields | documented
    namespace.kubectl("label", "namespace", namespace.name, f"{label}-")


@pytest.fixture
def s3_jobs(jobs, restricted, minio, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_MINIO", json.dumps(minio.connection()))
    jobs.connection |= restricted
    yield jobs
    jobs.stop_all()


def test_paths_that_a_pod_has_recorded_work_in_the_next(s3_jobs):
    base = s3_jobs.write("base/weights", "base").parent
    adapter = s3_jobs.run(TRAIN, Data(base))
    assert s3_jobs.run(LOAD, Data(adapter), Data(base)) == [True, "base", "best"]


def test_diff_names_the_changed_files_of_an_uploaded_folder(s3_jobs):
    recorded = []
    # It is uploaded in parts and then copied whole, so its two ETags differ.
    s3_jobs.write("corpus/large", "x" * 65 * 2**20)
    for files in ({"same": "1", "edited": "1"}, {"edited": "2", "deep/new": "3"}):
        for name, text in files.items():
            s3_jobs.write(f"corpus/{name}", text)
        s3_jobs.result(job := s3_jobs.start("def main(corpus): pass", Data("corpus")))
        recorded.append(JobProvenance.read(job.files.store, job.files.job_id))
    [changed] = [each for each in differences.between(*recorded)[0] if each.section == "Inputs"]
    assert changed.details == ["added: deep/new", "changed: edited"]


def test_plain_image_installs_resumes_and_needs_nothing_of_googles(s3_jobs, namespace, minio):
    s3_jobs.connection["base_image"] = images.BASE
    s3_jobs.write("corpus/text", "from the worker")
    job = s3_jobs.start(RESUMES, Data("corpus"), requirements=["six"])
    with s3_jobs.watching(job) as result:
        wait_for("the commit", lambda: "committed" in s3_jobs.lines)
        pod = namespace.pod(job.files.job_id)
        assert minio.secret not in json.dumps([pod, *namespace.get("jobs")])
        namespace.evict(pod)
        notes, user, installed = result()
    assert (minio.read(notes), user) == (b"from the worker", [1000, "kinetic", True])
    assert ("boto3" in installed, "google" in installed) == (True, False)


@pytest.mark.full_size
def test_missing_override_and_missing_keys_are_each_explained(s3_jobs, minio):
    override = s3_jobs.connection.pop("pod_override")
    with pytest.raises(ConfigurationError, match=r"violates PodSecurity.*pod_override for Pod Sec"):
        s3_jobs.run("def main(): pass")
    env = {k: v for k, v in s3_jobs.connection["env"].items() if k not in minio.keys}
    s3_jobs.connection |= {"pod_override": override, "env": env}
    with pytest.raises(ConfigurationError, match=r"no working AWS credentials.*in its env"):
        s3_jobs.run("def main(): pass")


@pytest.mark.whole_cluster
@pytest.mark.cpu_bound
@pytest.mark.full_size
def test_tiny_gemma_learns_on_nvidias_labels_through_a_drain(
    airflow, namespace, restricted, on_minio, minio, image, tiny_gemma, tmp_path
):
    preset = Path(tiny_gemma)
    content = b"".join(file.read_bytes() for file in sorted(preset.rglob("*.*")))
    version = hashlib.sha256(content).hexdigest()
    with_preset = images.with_folder("gemma", image, preset, "/preset", tmp_path, version)
    # TensorFlow tries to use the stand-in GPU if it can load NVML, so an empty file hides that.
    (hidden := tmp_path / "no-nvml").mkdir()
    (hidden / "libnvidia-ml.so.1").touch()
    without_nvml = images.with_folder("no-nvml", with_preset, hidden, "/no-nvml", tmp_path, version)
    changes = {**restricted, "node_labels": "nvidia", "base_image": without_nvml}
    changes["env"] = changes["env"] | TINY_MODEL_ENV | {"LD_LIBRARY_PATH": "/no-nvml"}
    first, second = namespace.nodes()
    with (
        namespace.accelerator(first, "NVIDIA-L40S"),
        default_connection_changed(airflow, **changes),
        ExitStack() as later,
    ):
        params = {"preset": "/preset", "accelerator": "gpu-l40s", **TINY_GEMMA_PARAMS}
        run = Run.trigger(airflow, "lora", **params)
        # That CPU task needs a node without a GPU's taint.
        wait_for("the base model", lambda: run.task("fetch")["state"] == "success", 400)
        later.enter_context(namespace.accelerator(second, "NVIDIA-L40S"))

        def is_training():
            return run.final_state() or "Epoch 1/" in " ".join(run.job_lines("fine_tune"))

        wait_for("the first epoch", is_training, 400)
        assert not run.final_state(), run.error("fine_tune")
        namespace.drain(namespace.pod(job_id_of(run, "fine_tune"))["spec"]["nodeName"])
        assert run.wait(timeout=600) == "success", run.error("fine_tune") + run.error("infer")
        tab, outputs = run.tab("fine_tune"), run.outputs("fine_tune")
    assert_learned(run.xcom("infer"))
    assert minio.read(run.xcom("fine_tune")).startswith(b"\x89HDF")
    assert run.task("fine_tune")["try_number"] == 1
    assert any("DEFERRED" in entry["event"] for entry in run.log("fine_tune"))
    assert [attempt["state"] for attempt in tab["attempts"]] == ["preempted", "success"]
    assert "adapter.lora.h5" in outputs


SHARDS = """
    import hashlib, os, time
    import airflow_provider_kinetic as kinetic
    def main():
        out, host = kinetic.output_dir(), kinetic.host_index()
        if os.environ["KINETIC_ATTEMPT"] == "1":
            (out / f"shard-{host}").write_bytes(bytes([host + 1]) * 2**26)
            kinetic.commit(wait=False, sharded=True)
            (out / f"shard-{host}").write_bytes(b"too late")
            print("has rewritten it")
            time.sleep(600)
        on_disk = sum(path.stat().st_blocks * 512 for path in out.iterdir()) / 2**26
        return round(on_disk, 1), hashlib.sha256((out / "shard-1").read_bytes()).hexdigest()
"""


@pytest.mark.full_size
def test_locked_down_pod_has_leases_for_shards_and_background_commits(s3_jobs):
    job = s3_jobs.start(SHARDS, hosts=2)
    with s3_jobs.watching(job) as result:
        for text in ("has rewritten it", "Commit 1 "):
            wait_for(text, lambda text=text: sum(text in line for line in s3_jobs.lines) == 2)
        assert asyncio.run(job.backend.preempt(job.files.latest_record()))
        assert list(result()) == [1, hashlib.sha256(b"\2" * 2**26).hexdigest()]
