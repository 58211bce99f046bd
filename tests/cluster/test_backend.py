"""Real pods, through the core alone."""

import asyncio
import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kubernetes.client import V1Container, V1EnvVar, V1Pod, V1PodSpec

from airflow_provider_kinetic import Data, SecretRef
from airflow_provider_kinetic.core.backends.base import Phase
from airflow_provider_kinetic.core.backends.kubernetes import diagnosis, manifest
from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.exceptions import (
    CapacityTimeout,
    ConfigurationError,
    EnvironmentSetupError,
    OutOfMemory,
    Preempted,
    RemoteError,
)
from airflow_provider_kinetic.hooks import KineticHook
from dev.stack import wait_for
from tests.cluster import images
from tests.cluster.cluster import ROOT
from tests.contracts.backends import FOREVER, BackendContract, await_phase, next_try
from tests.jobs import new_identity

NODE = "import os\ndef main(): return os.environ['NODE']"
NODE_NAME = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
TELLS_NODE = {"spec": {"containers": [{"env": [NODE_NAME]}]}}


class TestKubernetesBackend(BackendContract):
    pass


def test_api_server_accepts_every_accelerator_and_option(jobs, namespace):
    named = map(accelerators.parse, accelerators.names())
    # A GPU model without GKE's label is another cloud's.
    variants = [{"accelerator": each.name} for each in named if each.label or not each.model]
    variants += [
        {"accelerator": "gpu-l4", "spot": True, "cpu": 0.5, "memory": "1Gi", "disk": "10Gi"},
        {"accelerator": "v6e-16", "reservation": "mine", "kueue_queue": "team"},
        {"accelerator": "h100x8", "flex_start": True, "hosts": 2, "deadline": 2e9},
        {"backend": "pathways", "pod_override": TELLS_NODE},
        {"volumes": {"/a": Data("dag_file.py"), "/b": Data(".", fuse=True)}},
    ]
    submissions = [jobs.prepare("def main(): pass", **options) for options in variants]
    items = [build(each) for each in submissions for build in (manifest.job, manifest.service)]
    body = {"apiVersion": "v1", "kind": "List", "items": list(filter(None, items))}
    said = namespace.kubectl(
        "create", "--dry-run=server", "--validate=strict", "-f", "-", body=body
    )
    assert said.count("job.batch/") == len(variants)


@pytest.mark.whole_cluster
def test_pod_is_placed_on_the_node_with_its_accelerator_and_no_other(jobs, namespace):
    first, second = namespace.nodes()[:2]
    with (
        namespace.accelerator(first, "tpu-v5litepod-8"),
        namespace.accelerator(second, "gpu-a100x4"),
    ):
        asked = ["tpu-v5litepod-8", "gpu-a100x4", "gpu-a100x4"]
        started = [jobs.start(NODE, accelerator=name, pod_override=TELLS_NODE) for name in asked]
        assert [jobs.result(job) for job in started] == [first, second, second]
        others = ("tpu-v5litepod-4", "gpu-l4", "cpu")
        unplaced = {name: jobs.start(NODE, accelerator=name, capacity_timeout=3) for name in others}
        for name, job in unplaced.items():
            labels = f"job-id={job.files.job_id}"
            wait_for(
                "the scheduler",
                lambda on=labels: "Unschedulable" in str(namespace.get("pods", labels=on)),
            )
            with pytest.raises(CapacityTimeout, match=f"within 3 s .*none available with {name}"):
                jobs.result(job)


@pytest.mark.whole_cluster
def test_slice_that_is_partly_placed_waits_and_runs_nothing(jobs, namespace):
    with namespace.accelerator(namespace.nodes()[0], "gpu-a100x4"):  # It has room for two hosts.
        job = jobs.start(
            "def main(): print('ran')", accelerator="gpu-a100x4", hosts=3, capacity_timeout=8
        )
        wait_for("the scheduler", lambda: "Unschedulable" in str(namespace.get("pods")))
        with pytest.raises(CapacityTimeout, match=r"enough free nvidia.com/gpu"):
            jobs.result(job)
    assert not any(line.endswith("ran") for line in jobs.lines)


def test_large_arguments_and_data_arrive_and_the_manifest_stays_small(jobs, namespace):
    jobs.write("corpus/a b.txt", "text")
    source = """
        import os, shutil
        def main(small, large, corpus):
            shm = shutil.disk_usage("/dev/shm").total > 2**30
            return len(small), len(large), open(f"{corpus}/a b.txt").read(), shm, os.getuid()
    """
    job = jobs.start(source, "x" * 200_000, os.urandom(50_000_000), Data("corpus"))
    assert len(json.dumps(namespace.get("jobs"))) < 8000
    assert jobs.result(job) == [200_000, 50_000_000, "text", True, 1000]


def test_other_python_version_is_refused_by_name(jobs, tmp_path):
    both = rf"image has Python 3\.12 .* Python 3\.{sys.version_info.minor}"
    with pytest.raises(EnvironmentSetupError, match=both) as raised:
        jobs.run("def main(): pass", container_image=images.other_python(tmp_path))
    assert not raised.value.retryable


def test_secrets_are_in_no_spec_log_error_or_object(jobs, namespace, storage, monkeypatch):
    monkeypatch.setenv("KAGGLE_KEY", "captured-s3cr3t")
    jobs.variables["name"] = "variable-s3cr3t"
    namespace.kubectl("create", "secret", "generic", "mine", "--from-literal", "key=cluster-s3cr3t")
    source = """
        import os
        def main():
            values = [os.environ[name] for name in ("KAGGLE_KEY", "A", "B")]
            print(*values)
            raise ValueError(values, sum(map(len, values)))
    """
    env = {"A": SecretRef.variable("name"), "B": SecretRef.kubernetes("mine", "key")}
    job = jobs.start(source, capture_env_vars=["KAGGLE_*"], env_vars=env)
    await_phase(job, Phase.ENDED)
    (secret,) = namespace.get("secrets", labels="job-id")
    assert secret["metadata"]["ownerReferences"][0]["name"] == f"kinetic-{job.files.job_id}"
    seen = [namespace.get("jobs,pods,events"), namespace.kubectl("logs", "-l", "job-id")]
    with pytest.raises(RemoteError, match=re.escape("(['***', '***', '***'], 44)")) as raised:
        jobs.result(job)
    seen += map(storage.bucket.read, storage.bucket.list(f"jobs/{job.files.job_id}"))
    assert "s3cr3t" not in f"{seen} {raised.value} {jobs.lines}"


@pytest.mark.first_case_only
@pytest.mark.parametrize("victim", ["the function", "the runner"])
def test_out_of_memory_names_the_limit_and_is_no_preemption(jobs, victim):
    source = """
        import os
        def main(runner_too):
            if runner_too:  # As under cgroup v2, where the kernel kills the whole container.
                open(f"/proc/{os.getppid()}/oom_score_adj", "w").write("1000")
                while True:
                    if os.fork():
                        os.wait()
                    held = bytearray(b"x") * 2**20
            return len(bytearray(b"x") * 2**30)
    """
    job = jobs.start(source, victim == "the runner", memory="200Mi")
    with pytest.raises(OutOfMemory, match=r"^The job used up its memory limit of 200Mi"):
        jobs.result(job)
    assert job.files.latest_record().attempt == 1


def test_pod_override_as_a_model_with_a_sidecar(jobs, image):
    containers = [
        V1Container(
            name="sidecar", image=image, command=["sh", "-c", "trap exit TERM; sleep 600 & wait"]
        ),
        V1Container(name="base", env=[V1EnvVar(name="NODE", value="$(overridden)")]),
    ]
    assert (
        jobs.run(NODE, pod_override=V1Pod(spec=V1PodSpec(containers=containers))) == "$(overridden)"
    )


def test_mounted_inputs_are_read_at_their_mounts(jobs, storage):
    """No FUSE driver runs here, so pod_override puts another volume in the place of its own."""
    storage.bucket.write("sets/one/a.txt", b"in the bucket")
    field = {"path": "a.txt", "fieldRef": {"fieldPath": "metadata.labels['job-id']"}}
    override = {
        "spec": {"volumes": [{"name": "kinetic-data-0", "downwardAPI": {"items": [field]}}]}
    }
    source = "def main(folder, file): return open(f'{folder}/a.txt').read(), open(file).read()"
    given = [Data(f"gs://jobs/sets/one/{name}", fuse=True) for name in ("", "a.txt")]
    job = jobs.start(source, *given, pod_override=override)
    assert jobs.result(job) == [job.files.job_id] * 2


def test_cluster_without_the_fuse_driver_says_so(jobs, monkeypatch):
    monkeypatch.setattr(diagnosis, "MOUNT_TIMEOUT", 0)
    with pytest.raises(ConfigurationError, match=r"gcsfuse.csi.storage.gke.io not found.*enable"):
        jobs.run("def main(): pass", volumes={"/data": Data(".", fuse=True)})


def test_gpu_driver_that_the_node_mounts_is_on_the_paths_of_any_image(jobs):
    mount = {"name": "driver", "mountPath": "/usr/local/nvidia/lib64"}
    container = {"volumeMounts": [mount], "env": [{"name": "LD_LIBRARY_PATH", "value": "/own"}]}
    override = {
        "spec": {"volumes": [{"name": "driver", "emptyDir": {}}], "containers": [container]}
    }
    source = "import os\ndef main(): return os.environ['LD_LIBRARY_PATH']"
    assert jobs.run(source, pod_override=override) == "/own:/usr/local/nvidia/lib64"


def test_retry_replaces_a_job_whose_worker_died_while_submitting_it(jobs, namespace):
    identity = new_identity()
    submission = jobs.prepare("def main(): return 1", identity=identity)
    jobs.client.job(identity.job_id()).files.write_record(submission.record)
    namespace.kubectl("create", "-f", "-", body=manifest.job(submission))
    assert jobs.run("def main(): return 1", identity=next_try(identity)) == 1


def test_job_outlasts_a_role_that_is_replaced(jobs, namespace):
    job = jobs.start("def main(): return 1")
    (role,) = namespace.get("roles")
    namespace.kubectl("delete", "role", role["metadata"]["name"])
    with jobs.watching(job) as result:
        try:
            wait_for("the refusal", lambda: "is left alone" in jobs.notes[-1])
        finally:
            namespace.kubectl("apply", "-f", ROOT / "deploy" / "rbac.yaml")
        assert result() == 1
    assert any("grant Airflow the role" in note for note in jobs.notes)


def test_misspelt_pod_override_is_refused_and_leaves_nothing(jobs):
    with pytest.raises(ConfigurationError, match="unknown field.*node_selector"):  # noqa: RUF043
        jobs.start(NODE, pod_override={"spec": {"node_selector": {"a": "b"}}})


def test_suspended_job_waits_and_says_why_once(jobs, namespace):
    job = jobs.start("def main(): return 1", kueue_queue="team")
    with jobs.watching(job) as result:
        wait_for("the reason", lambda: len(jobs.notes) > 1)
        for patch in ({"metadata": {"annotations": {"a": "b"}}}, {"spec": {"suspend": False}}):
            namespace.kubectl(
                "patch", "job", f"kinetic-{job.files.job_id}", "-p", json.dumps(patch)
            )
        assert result() == 1
    assert jobs.notes[1:] == ["Waiting to be admitted: the Job is queued or suspended"]


@pytest.mark.parametrize(
    ("options", "error", "expected"),
    [
        ({"container_image": "{registry}/absent:1"}, EnvironmentSetupError, "absent:1.*not found"),
        (
            {"env_vars": {"A": SecretRef.kubernetes("no", "key")}},
            ConfigurationError,
            '"no" not found',
        ),
        (
            {"pod_override": {"spec": {"serviceAccountName": "no"}}},
            ConfigurationError,
            '"no" not found',
        ),
    ],
)
@pytest.mark.timeout(60, func_only=True)
def test_pod_that_can_never_start_fails_soon(jobs, options, error, expected):
    if image := options.get("container_image"):
        options = {"container_image": image.format(registry=os.environ["KINETIC_TEST_REGISTRY"])}
    with pytest.raises(error, match=expected) as raised:
        jobs.run(NODE, **options)
    assert not raised.value.retryable


def test_quota_that_can_never_fit_fails_and_one_in_use_is_waited_for(jobs, namespace):
    namespace.kubectl("create", "quota", "small", "--hard", "requests.memory=1Gi")
    try:
        wait_for("the quota", lambda: namespace.get("resourcequotas")[0]["status"].get("used"))
        with pytest.raises(ConfigurationError, match=r"exceeded quota: small.*ask for less"):
            jobs.run(NODE, memory="2Gi")
        holder = jobs.start(FOREVER, memory="1Gi")
        await_phase(holder, Phase.RUNNING)
        with jobs.watching(jobs.start("def main(): return 1", memory="1Gi")) as result:
            wait_for("the reason", lambda: "Waiting for the quota small" in jobs.notes[-1])
            asyncio.run(holder.stop())
            assert result() == 1
    finally:
        namespace.kubectl("delete", "quota", "small")


@pytest.mark.full_size
def test_capacity_clock_starts_again_when_a_sibling_starts_or_ends(jobs):
    nowhere = {"spec": {"nodeSelector": {"no": "such"}}}
    waiting = jobs.start(NODE, pod_override=nowhere, capacity_timeout=15)
    time.sleep(15)
    await_phase(sibling := jobs.start(FOREVER), Phase.RUNNING)
    # Like a restarted triggerer, this watcher has seen nothing so far.
    with jobs.watching(waiting) as result:
        time.sleep(7)
        stopped_at = time.time()
        asyncio.run(sibling.stop())
        with pytest.raises(CapacityTimeout):
            result()
    assert time.time() - stopped_at > 14


@pytest.mark.first_case_only
@pytest.mark.parametrize("resource", ["count/jobs.batch", "count/secrets"])
def test_quota_on_jobs_or_secrets_that_is_in_use_is_waited_for(
    jobs, new_namespace, monkeypatch, resource
):
    own = new_namespace()
    jobs.connection["namespace"] = own.name
    monkeypatch.setenv("AIRFLOW_CONN_DIRECT", own.connection())
    own.kubectl("create", "quota", "few", "--hard", f"{resource}=1")
    wait_for("the quota", lambda: own.get("resourcequotas")[0]["status"].get("used"))
    holder = jobs.start(FOREVER)
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(jobs.run, "def main(): return 1")
        wait_for("the reason", lambda: f"used up the {resource} of the quota few" in jobs.notes[-1])
        asyncio.run(holder.stop())
        assert second.result(120) == 1
    own.await_empty()


@pytest.mark.parametrize(
    ("container", "expected"),
    [
        ({"image": "{registry}/absent:1"}, "absent:1 of the init container fetch cannot be pulled"),
        (
            {"command": ["sh", "-c", "echo no such bucket; exit 3"]},
            "(?s)init container fetch failed with exit code 3.*no such bucket",
        ),
    ],
)
@pytest.mark.timeout(90, func_only=True)
def test_init_container_that_cannot_finish_fails_soon(jobs, image, container, expected):
    container = {"name": "fetch", "image": image, **container}
    container["image"] = container["image"].format(registry=os.environ["KINETIC_TEST_REGISTRY"])
    with pytest.raises(EnvironmentSetupError, match=expected):
        jobs.run(NODE, pod_override={"spec": {"initContainers": [container]}})


def test_account_without_the_role_is_told_so(jobs, namespace, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_DIRECT", namespace.connection(account="default"))
    with pytest.raises(ConfigurationError, match=r"forbidden.*deploy/rbac\.yaml"):
        jobs.start(NODE)


def test_first_request_to_an_api_server_that_is_starting_is_retried(
    jobs, namespace, proxy, monkeypatch
):
    monkeypatch.setenv("AIRFLOW_CONN_DIRECT", namespace.connection(proxy.url))
    proxy.denials = 3
    assert jobs.run("def main(): return 7") == 7
    assert proxy.denials == 0


def test_preemptions_past_the_limit(jobs, namespace):
    job = jobs.start(FOREVER, max_preemptions=1)
    with jobs.watching(job) as result:
        for attempt in (1, 2):
            namespace.evict(namespace.pod(job.files.job_id, attempt=attempt))
        with pytest.raises(Preempted, match=r"\(its pod was evicted\) and has used its 1 restart"):
            result()


def test_group_evicted_with_nobody_watching_restarts_whole(jobs, namespace):
    source = """
        import os, socket, time
        import airflow_provider_kinetic as kinetic
        def main():
            mine = kinetic.output_dir() / str(kinetic.host_index())
            if mine.exists():
                return sorted(os.listdir(mine.parent)), socket.getfqdn().split(".")[1]
            mine.touch()
            kinetic.commit()
            time.sleep(600)
    """
    job = jobs.start(source, hosts=2)
    wait_for(
        "the commit",
        lambda: len(job.files.store.list(f"{job.files.commits_prefix}/manifests")) == 2,
    )
    namespace.evict(namespace.pod(job.files.job_id))
    wait_for("the pods to go", lambda: not namespace.get("pods"))
    assert jobs.result(job) == [["0", "1"], f"kinetic-{job.files.job_id}"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, r"Cluster: OK\. Permissions: OK\. Store: OK\.$"),
        (
            {"namespace": "default"},
            r"Cluster: OK\. Permissions: Airflow may not create jobs.*Store: OK",
        ),
        ({"kubernetes_conn_id": "dead"}, r"Cluster: .*127\.0\.0\.1:9 is unavailable.*Store: OK"),
        ({"store": "gs://absent"}, r"Cluster: OK\. Permissions: OK\. Store: .*does not exist"),
    ],
)
def test_connection_says_what_failed(jobs, namespace, monkeypatch, change, expected):
    monkeypatch.setenv("AIRFLOW_CONN_DEAD", namespace.connection("https://127.0.0.1:9"))
    connection = {"conn_type": "kinetic", "extra": jobs.connection | change}
    monkeypatch.setenv("AIRFLOW_CONN_MINE", json.dumps(connection))
    worked, message = KineticHook("mine").test_connection()
    assert re.match(expected, message), message
    assert worked == (not change)
