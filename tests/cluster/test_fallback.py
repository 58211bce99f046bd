"""Real pods that move to another accelerator, or to more memory."""

import time

import pytest

from airflow_provider_kinetic.exceptions import CapacityTimeout
from dev.runs import Run
from dev.stack import wait_for
from tests.cluster.cluster import GKE
from tests.cluster.obedient import job_id_of
from tests.jobs import new_identity

ACCELERATOR = "import os\ndef main(): return os.environ['KINETIC_ACCELERATOR']"


def test_choices_go_round_one_at_a_time_until_the_timeout(jobs, namespace):
    options = {"accelerator": ["gpu-l4", "tpu-v6e-16"], "fallback_after": 1, "capacity_timeout": 14}
    job, began, most_pending = jobs.start(ACCELERATOR, **options), time.monotonic(), 0
    with jobs.watching(job) as result:
        while (outcome := job.files.outcome(job.files.latest_record().attempt)) is None or (
            "did not start" not in outcome.failure.message
        ):
            pods = namespace.get("pods", f"job-id={job.files.job_id}")
            attempts = {pod["metadata"]["labels"]["kinetic/attempt"] for pod in pods}
            most_pending = max(most_pending, len(attempts))
            assert time.monotonic() < began + 90
            time.sleep(0.1)
        with pytest.raises(CapacityTimeout, match="on any of gpu-l4, tpu-v6e-16"):
            result()
    moves = [note.partition(":")[0] for note in jobs.notes if note.startswith("Moving")]
    assert moves[:2] == ["Moving from gpu-l4 to tpu-v6e-16", "Moving from tpu-v6e-16 to gpu-l4"]
    assert most_pending == 1


@pytest.mark.whole_cluster
def test_job_stays_while_a_node_is_coming_and_moves_at_once_when_it_is_refused(jobs, namespace):
    with namespace.accelerator(namespace.nodes()[0], "gpu-a100x4"):
        job = jobs.start(ACCELERATOR, accelerator=["gpu-l4", "gpu-a100"], fallback_after=1)
        pod = namespace.pod(job.files.job_id, "Pending")
        namespace.stage_events(pod, TriggeredScaleUp="Pod triggered scale-up: [{l4 0->1 (max: 4)}]")
        with jobs.watching(job) as result:
            time.sleep(5)
            assert job.files.latest_record().attempt == 1
            namespace.stage_events(pod, FailedScaleUp="Scale up failed: GCE out of resources.")
            assert result() == "gpu-a100"
    assert any("Moving from gpu-l4 to gpu-a100: " in note for note in jobs.notes)


def test_next_run_starts_at_the_size_that_worked(jobs):
    source = "def main(): return len(b'x' * (400 << 20)) >> 20"
    attempts = []
    for _ in range(2):
        identity = new_identity(owner={"dag_id": jobs.folder.name, "task_id": "train"})
        job = jobs.start(source, memory=["300Mi", "1Gi"], identity=identity)
        assert jobs.result(job) == 400
        attempts.append(job.files.latest_record().attempt)
    assert attempts == [2, 1]
    assert any(
        note.startswith("Starting with memory=1Gi, as an earlier run") for note in jobs.notes
    )


@pytest.mark.full_size
@pytest.mark.whole_cluster
def test_jobs_fall_back_and_grow_from_their_commits_across_a_triggerer_restart(
    airflow, namespace, storage
):
    def pod_at(task_id, attempt):
        def has_committed():
            return run.final_state() or f"entry {attempt}" in run.job_lines(task_id)

        wait_for(f"attempt {attempt} of {task_id}", has_committed, 240)
        assert not run.final_state(), run.error(task_id)
        return namespace.pod(job_id_of(run, task_id), attempt=attempt)

    first, second = namespace.nodes()
    with namespace.accelerator(second, "gpu-b200x8"):
        with namespace.accelerator(first, "gpu-a100x4", **{f"{GKE}/gke-spot": "true"}):
            run = Run.trigger(airflow, "fallback")
            namespace.evict(pod_at("falls", 1))
            falling, growing = pod_at("falls", 2), pod_at("grows", 1)
            airflow.stop("triggerer")
            namespace.evict(falling)
            namespace.kubectl("label", "pod", growing["metadata"]["name"], "grow-now=yes")
        with namespace.accelerator(first, "gpu-a100x4"):
            airflow.start("triggerer")
            on_demand = pod_at("falls", 3)
        namespace.evict(on_demand)
        assert run.wait() == "success", run.error("falls") + run.error("grows")
    assert run.xcom("falls") == ["gpu-a100:spot", "gpu-a100:spot", "gpu-a100", "gpu-b200"]
    assert run.xcom("grows") == [["1", "2", "3"], 600]
    assert [run.task(name)["try_number"] for name in ("falls", "grows")] == [1, 1]
    assert "Out of memory at 500Mi; resuming with 1Gi" in run.job_lines("grows")
    states = [attempt["state"] for attempt in run.tab("falls")["attempts"]]
    assert states == ["preempted", "preempted", "preempted", "moved", "success"]
    commits = f"jobs/{job_id_of(run, 'grows')}/commits"
    wait_for("the sweeper to delete the commits", lambda: not storage.bucket.list(commits))
