"""A job runs on the hardware that it asked for, and on no other."""

import asyncio
import hashlib
import json
from contextlib import aclosing

import pytest

from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.monitor.outcome import capacity_failure
from airflow_provider_kinetic.exceptions import CapacityTimeout, EnvironmentSetupError
from dev.stack import wait_for
from tests.cluster.cluster import GKE
from tests.jobs import new_identity

PLATFORMS = "import os\ndef main(): return os.environ['JAX_PLATFORMS']"
ONE = "def main(): return 1"


def await_scheduler(namespace, job):
    labels = f"job-id={job.files.job_id}"
    wait_for("the scheduler", lambda: "Unschedulable" in str(namespace.get("pods", labels=labels)))


@pytest.fixture
def urgent(namespace):
    """A pod_override that goes first in the scheduler's queue, and evicts nobody."""
    settings = ["--value", "1000", "--preemption-policy", "Never"]
    namespace.kubectl("create", "priorityclass", namespace.name, *settings)
    yield {"spec": {"priorityClassName": namespace.name}}
    namespace.kubectl("delete", "priorityclass", namespace.name)


@pytest.mark.whole_cluster
def test_two_jobs_that_compete_for_one_slice_run_one_after_the_other(jobs, namespace, urgent):
    source = "import time\ndef main(): return time.time()"
    options = {"accelerator": "tpu-v6e-16", "capacity_timeout": 150}
    nodes, pool = namespace.nodes(), {f"{GKE}/gke-nodepool": "slice"}
    # The slice's nodes come one at a time, and the second job would get the second node.
    with namespace.accelerator(nodes[0], "tpu-v6e-16", **pool):
        first = jobs.start(source, **options)
        await_scheduler(namespace, first)
        second = jobs.start(source, **options, pod_override=urgent)
        await_scheduler(namespace, second)
        with namespace.accelerator(nodes[1], "tpu-v6e-16", **pool):
            assert jobs.result(first) < jobs.result(second)


@pytest.mark.first_case_only
@pytest.mark.whole_cluster
@pytest.mark.parametrize(
    ("labels", "option"),
    [
        ({f"{GKE}/gke-spot": "true"}, {"spot": True}),
        (
            {f"{GKE}/reservation-name": "big", f"{GKE}/reservation-project": "owner"},
            {"reservation": "projects/owner/reservations/big"},
        ),
    ],
)
def test_job_stays_off_spot_and_reserved_nodes_unless_it_asks(jobs, namespace, labels, option):
    with namespace.accelerator(namespace.nodes()[0], "gpu-a100x4", **labels):
        plain = jobs.start(ONE, accelerator="gpu-a100", capacity_timeout=3)
        await_scheduler(namespace, plain)
        with pytest.raises(CapacityTimeout, match="spot nodes need spot=True"):
            jobs.result(plain)
        by_option = jobs.start(ONE, accelerator="gpu-a100", **option)
        selecting = {"spec": {"nodeSelector": labels}}
        by_override = jobs.start(ONE, accelerator="gpu-a100", pod_override=selecting)
        assert [jobs.result(by_option), jobs.result(by_override)] == [1, 1]


@pytest.mark.whole_cluster
def test_pool_of_one_run_takes_only_that_runs_jobs(gke_jobs, namespace):
    def start(run_id):
        identity = new_identity(owner={"dag_id": "d", "run_id": run_id})
        return gke_jobs.start(ONE, accelerator="tpu-v3-4", identity=identity)

    label = {"kinetic/run": hashlib.sha256(b'["d", "mine"]').hexdigest()[:8]}
    with namespace.accelerator(namespace.nodes()[0], "tpu-v3-4", **label):
        await_scheduler(namespace, start("another"))
        assert gke_jobs.result(start("mine")) == 1
        gke_jobs.stop_all()


@pytest.mark.first_case_only
@pytest.mark.whole_cluster
@pytest.mark.parametrize(
    ("name", "found", "platforms", "problem"),
    [
        ("gpu-a100x4", "4 x Stand-in", "cuda,cpu", "GPU: NVIDIA's driver cannot be loaded"),
        ("tpu-v5litepod-8", "8 TPU device(s)", "tpu,cpu", "TPU: there is no device in /dev/vfio"),
    ],
)
def test_job_needs_its_device_and_tells_jax_to_use_it(
    jobs, namespace, name, found, platforms, problem
):
    node = namespace.nodes()[0]
    with (
        namespace.accelerator(node, name, has_device=False),
        pytest.raises(EnvironmentSetupError, match=f"cannot use its {problem}"),
    ):
        jobs.run("def main(): print('ran')", accelerator=name)
    assert "ran" not in jobs.lines

    with namespace.accelerator(node, name):
        chosen = jobs.start(PLATFORMS, accelerator=name)
        env = {key: value for key, value in jobs.connection["env"].items() if "JAX" not in key}
        jobs.connection["env"] = env
        assert (jobs.run(PLATFORMS, accelerator=name), jobs.result(chosen)) == (platforms, "cpu")
    assert f"Found {found}" in jobs.lines


def test_quota_stays_the_reason_after_the_autoscaler_backs_off(jobs, namespace):
    job = jobs.start(ONE, accelerator="gpu-l4", capacity_timeout=600)
    pod = namespace.pod(job.files.job_id, "Pending")
    await_scheduler(namespace, job)
    staged = {
        "TriggeredScaleUp": "Pod triggered scale-up: [{l4-pool 0->1 (max: 4)}]",
        "FailedScaleUp": (
            "Node scale up in zones us-central1-a associated with this pod failed: GCE quota "
            "exceeded. Pod is at risk of not being scheduled."
        ),
        "NotTriggerScaleUp": "Pod didn't trigger scale-up: 1 in backoff after failed scale-up",
    }
    namespace.stage_events(pod, **staged)
    record = job.files.latest_record()

    async def explained():
        async with aclosing(job.backend.watch(record)) as statuses, asyncio.timeout(60):
            while "for lack of Google Cloud quota" not in (status := await anext(statuses)).reason:
                pass
            return status

    advice = capacity_failure(record, run_blocking(explained())).message
    assert ("more quota" in advice, "add a node pool" in advice) == (True, False)


@pytest.mark.full_size
@pytest.mark.whole_cluster
def test_doctor_reports_from_inside_a_pod(jobs, namespace, kinetic_cli, monkeypatch):
    def doctor(flags="", fails=True, env=(), **changes):
        extra = jobs.connection | changes | {"env": jobs.connection["env"] | dict(env)}
        connection = json.dumps({"conn_type": "kinetic", "extra": extra})
        monkeypatch.setenv("AIRFLOW_CONN_KINETIC_DEFAULT", connection)
        said = kinetic_cli(f"doctor --run --yes --output json {flags}", fails=fails)
        rows = [row for row in json.loads(said.removesuffix("1")) if row["check"].startswith("job")]
        problems = " ".join(row["detail"] for row in rows if row["result"] == "failed")
        return [row["result"] for row in rows], problems or rows[3]["detail"]

    ok, failed, unknown = "ok", "failed", "unknown"
    node, gpu = namespace.nodes()[0], "--accelerator gpu-a100x2"
    with namespace.accelerator(node, "gpu-a100x4"):
        assert doctor(gpu, fails=False) == ([ok] * 5, "2 x Stand-in")
    with namespace.accelerator(node, "gpu-a100x4", has_device=False):
        results, said = doctor(gpu)
    assert (results, "NVIDIA's driver" in said) == ([ok, ok, ok, failed, unknown], True)

    results, said = doctor(env={"PIP_FIND_LINKS": ""})
    assert (results, "UV_DEFAULT_INDEX" in said) == ([ok, ok, ok, ok, failed], True)
    results, said = doctor(base_image=f"{jobs.connection['base_image']}-absent")
    assert (results, "cannot be pulled" in said) == ([ok, failed, unknown, unknown, unknown], True)
    results, said = doctor(service_account="absent")
    assert (results, "service_account" in said) == ([failed, *[unknown] * 4], True)
