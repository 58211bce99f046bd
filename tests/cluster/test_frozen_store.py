"""Jobs stop while their store hangs, and their stops are recorded when it is back."""

import subprocess
import sys
import time

import pytest

from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from dev.runs import Run
from dev.stack import wait_for
from tests.sizes import IS_FULL_SIZE

COUNT = 30 if IS_FULL_SIZE else 6
pytestmark = [pytest.mark.cpu_bound, pytest.mark.usefixtures("on_minio")]


def start(airflow, minio, count):
    """Return a run and its jobs' files, once every task has deferred and its job has committed."""
    run = Run.trigger(airflow, "many", count=count)
    all_deferred = ["deferred"] * count
    wait_for("the tasks", lambda: [t["state"] for t in run.tasks("sleep")] == all_deferred, 600)
    store = minio.stores().open("s3://jobs")
    ids = (run.pointer("sleep", index)["job_id"] for index in range(count))
    jobs = [JobFiles(store, job_id) for job_id in ids]
    for files in jobs:
        wait_for(
            "a commit", lambda files=files: store.list(f"{files.commits_prefix}/manifests"), 240
        )
    return run, jobs


def await_export(files, uri):
    def has_arrived():
        return uri.encode() in (files.store.read(files.export_key(1)) or b"")

    wait_for("the export", has_arrived, 180)


def assert_recorded(minio, run, jobs, reason):
    for index, files in enumerate(jobs):
        await_export(files, f"s3://models/{run.run_id}/{index}")
        assert files.outcome(1).failure.message == f"The job was stopped because its task {reason}."
        assert minio.read(f"s3://models/{run.run_id}/{index}/model") == str(index).encode()


@pytest.mark.first_case_only
@pytest.mark.parametrize("triggerer", ["up", "down"])
def test_run_that_is_marked_failed_leaves_nothing(airflow, namespace, minio, triggerer):
    run, jobs = start(airflow, minio, COUNT)
    assert len(namespace.leftovers()) == 4 * COUNT
    if triggerer == "down":
        airflow.stop("triggerer")
    with minio.frozen():
        airflow.request("PATCH", run.path, {"state": "failed"})
        if triggerer == "down":
            time.sleep(35)
            airflow.start("triggerer")
        began = time.monotonic()
        namespace.await_empty(120)
        print(f"Seconds until {COUNT} jobs were gone: {time.monotonic() - began:.0f}")
        # Long enough for the requests that hang to fail.
        time.sleep(150 if triggerer == "down" else 0)
    assert_recorded(minio, run, jobs, "failed or was marked as failed")


@pytest.mark.full_size
def test_prune_and_sweeper_tell_whose_job_it_is_from_the_cluster(airflow, namespace, minio):
    run, (pruned, misled, swept, wanted) = start(airflow, minio, 4)
    airflow.stop("triggerer")

    def mark(index):
        airflow.request("PATCH", f"{run.path}/taskInstances/sleep/{index}", {"new_state": "failed"})

    def running():
        return {job["metadata"]["labels"]["job-id"] for job in namespace.get("jobs")}

    edited = run.pointer("sleep", 1) | {"job_id": wanted.job_id}
    path = f"{run.path}/taskInstances/sleep/xcomEntries/_kinetic_job"
    airflow.request("PATCH", path, {"value": edited, "map_index": 1})
    prune = ["-m", "airflow_provider_kinetic", "jobs", "prune", "--conn-id", "on_minio", "--yes"]
    with minio.frozen():
        mark(0)
        pruning = subprocess.Popen([sys.executable, *prune], env=airflow.env)
        wait_for("prune to stop the job", lambda: pruned.job_id not in running())
        mark(1)
        mark(2)
        airflow.start("triggerer")
        wait_for("the sweeper to stop the job", lambda: swept.job_id not in running())
    assert pruning.wait(120) == 0
    await_export(swept, f"s3://models/{run.run_id}/2")
    # The new triggerer may still run the misled task's trigger, which knows its real job.
    assert running() - {misled.job_id} == {wanted.job_id}
    assert wanted.outcome(1) is None
    namespace.kubectl("delete", "job", f"kinetic-{misled.job_id}", "--ignore-not-found")
    mark(3)
