"""Never lose a run, never leak an accelerator: real faults under a real Airflow."""

import json
import os
import signal
import sqlite3
import time
from contextlib import closing, contextmanager
from datetime import datetime

import pytest
from airflow.sdk import Context

from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from dev.runs import Run
from dev.stack import wait_for
from tests.cluster import cluster
from tests.cluster.obedient import Obedient, job_id_of
from tests.sizes import IS_FULL_SIZE
from tests.stalls import stalled

AGE_LAST_HEARTBEAT = """
    UPDATE job SET latest_heartbeat = datetime('now', '-1 minute')
    WHERE id = (SELECT max(id) FROM job WHERE job_type = 'TriggererJob')
"""


def restarts(job):
    return [line for line in job.lines() if line.startswith("Restart")]


def test_clear_stops_the_old_job_and_a_new_one_succeeds(airflow, storage, namespace):
    job = Obedient(airflow, storage).ready().commit("of the old job")
    job.run.clear()
    job.ready(try_number=2)
    wait_for("the old pod to go", lambda: len(namespace.get("pods")) == 1)
    assert job.job_id(2) != job.job_id(1)
    assert job.end(try_number=2)["restored"] is None


@pytest.mark.may_skip
@pytest.mark.skipif(
    "task_state_store" not in Context.__annotations__, reason="Only Airflow 3.3 remembers the job."
)
def test_clearing_a_finished_run_stops_the_job_that_its_dead_worker_left(
    airflow, storage, namespace
):
    airflow.stop("triggerer")  # Or its sweeper would be first.
    job = Obedient(airflow, storage, "blocking").ready()
    os.kill(job.run.task("obey")["pid"], signal.SIGKILL)
    assert job.run.wait() == "failed"
    job.run.clear()
    job.await_line(f"Stopping {job.job_id()}", try_number=2).end(try_number=2)


@contextmanager
def left_alone_by_the_scheduler(airflow, dag_id):
    """Airflow's scheduler crashes if a run is deleted while it works on it."""

    def heartbeat():
        return airflow.request("GET", "/monitor/health")["scheduler"]["latest_scheduler_heartbeat"]

    airflow.request("PATCH", f"/dags/{dag_id}", {"is_paused": True})
    try:
        paused_at = heartbeat()
        wait_for("the scheduler's loop to end", lambda: heartbeat() != paused_at)
        yield
    finally:
        airflow.request("PATCH", f"/dags/{dag_id}", {"is_paused": False})


@pytest.mark.full_size
def test_deleting_the_run_stops_the_job_and_its_re_creation_gets_another(
    airflow, storage, namespace
):
    job = Obedient(airflow, storage).ready()
    old = job.job_id()
    with left_alone_by_the_scheduler(airflow, "deferred"):
        airflow.request("PATCH", job.run.path, {"state": "queued"})
        airflow.request("DELETE", job.run.path)
    namespace.await_empty()
    Run.trigger(airflow, "deferred", job.run.run_id)
    assert not job.end()["outputs"].endswith(old)


@pytest.mark.first_case_only
@pytest.mark.parametrize("triggerer", ["up", "down"])
def test_execution_timeout_stops_the_job_within_seconds(airflow, storage, namespace, triggerer):
    if triggerer == "down":
        airflow.stop("triggerer")
    job = Obedient(airflow, storage, "limited")
    namespace.pod(job.job_id())
    limit = datetime.fromisoformat(job.run.task("obey")["start_date"]).timestamp() + 30
    wait_for(
        "the pod to stop",
        lambda: not namespace.get("pods", fields="status.phase=Running"),
    )
    print("Seconds past the limit:", late := time.time() - limit)
    assert 0 < late < 10
    assert job.run.wait() == "failed"
    assert job.run.error("obey").startswith("AirflowTaskTimeout")


def age_last_heartbeat(airflow):
    """Make the newest triggerer look long silent, which would take 30 seconds."""
    with closing(sqlite3.connect(airflow.home / "airflow.db", timeout=60)) as database, database:
        database.execute(AGE_LAST_HEARTBEAT)


def test_triggerers_that_stall_overlap_and_die_leave_the_job_alone(airflow, storage, namespace):
    job = Obedient(airflow, storage).ready()
    pod = namespace.pod(job.job_id())["metadata"]["uid"]

    def logged(text):
        return sum(text in entry["event"] for entry in job.run.log("obey"))

    with stalled(airflow, "triggerer"):
        age_last_heartbeat(airflow)
        airflow.start("triggerer", name="second")
        wait_for("the second triggerer to take the trigger", lambda: logged(") starting") == 2)
    wait_for("the first to give it up", lambda: logged("trigger completed"))
    airflow.stop("second", signal.SIGKILL)
    age_last_heartbeat(airflow)
    wait_for("the first to take it back", lambda: job.tell("say back") or "back" in job.lines())
    assert [found["metadata"]["uid"] for found in namespace.get("pods")] == [pod]
    assert job.end()["attempt"] == 1


@pytest.mark.first_case_only
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_retry_adopts_the_job_of_a_worker_that_was_killed(airflow, storage, namespace, number):
    job = Obedient(airflow, storage, "retrying")
    wait_for("its pod", lambda: namespace.get("pods"))
    (submitted,) = namespace.get("jobs")
    worker = job.run.task("obey")["pid"]
    if number == signal.SIGTERM:  # A shutdown asks first.
        os.kill(worker, number)
        time.sleep(3)
    os.kill(worker, signal.SIGKILL)
    job.await_line("Attaching to", try_number=2).ready(try_number=2)
    assert [found["metadata"]["uid"] for found in namespace.get("jobs")] == [
        submitted["metadata"]["uid"]
    ]
    assert job.end(try_number=2)["attempt"] == 1


def test_retry_of_a_failed_job_is_a_new_attempt_and_its_secret_is_in_no_log(airflow):
    airflow.request("POST", "/variables", {"key": "name", "value": "variable-s3cr3t"})
    run = Run.trigger(airflow, "flaky")
    assert run.wait() == "success"
    assert run.error("flaky").startswith("RemoteError: ValueError: ***\n")
    assert run.xcom("flaky") == f"kinetic-{job_id_of(run, 'flaky')}-a2-0"
    assert "s3cr3t" not in json.dumps([run.log("flaky"), run.task("flaky")])


@pytest.mark.whole_cluster
@pytest.mark.parametrize("variant", ["deferred", "blocking"])
def test_drained_job_resumes_from_its_commit_at_no_retrys_cost(
    airflow, storage, namespace, variant
):
    job = Obedient(airflow, storage, variant).ready().commit("step 7")
    namespace.drain(namespace.pod(job.job_id())["spec"]["nodeName"])
    job.await_line("Restored output_dir() from commit 1")
    wait_for("the function", lambda: job.lines().count("ready") == 2)
    assert job.end()["restored"] == "step 7"
    assert restarts(job) == [f"Restart 1 of 10: {job.job_id()} was preempted (its pod was evicted)"]


@pytest.mark.whole_cluster
def test_pod_evicted_before_it_starts(airflow, storage, namespace):
    job = Obedient(airflow, storage, accelerator="gpu-a100x4").await_line("Waiting for a node")
    wait_for("the tab to say why", lambda: "Waiting for a node" in job.tab().get("reason", ""))
    assert (job.tab()["state"], job.tab()["chip_hours"]) == ("waiting", 0)
    namespace.evict(namespace.pod(job.job_id(), "Pending"))
    job.await_line("Restart 1 of 10")
    with namespace.accelerator(namespace.nodes()[0], "gpu-a100x4"):
        assert job.end()["attempt"] == 2
    shown = job.tab()
    assert [attempt["state"] for attempt in shown["attempts"]] == ["preempted", "success"]
    held = sum(seconds for stage, seconds in shown["seconds"].items() if stage != "queue")
    assert (held > 0, shown["chip_hours"]) == (True, pytest.approx(4 * held / 3600, abs=1e-6))


@pytest.mark.whole_cluster
def test_job_on_a_lost_node_resumes_on_another(airflow, storage, namespace):
    job = Obedient(airflow, storage, "impatient").ready().commit("step 7")
    node = namespace.pod(job.job_id())["spec"]["nodeName"]
    cluster.testbed("cut", node)
    try:
        if not IS_FULL_SIZE:
            namespace.declare_unreachable(node)
        wait_for("the function to run again", lambda: job.lines().count("ready") == 2, 240)
        assert job.end()["restored"] == "step 7"
    finally:
        cluster.testbed("mend", node)
        namespace.kubectl("wait", "--for=condition=Ready", f"node/{node}", "--timeout=120s")
    assert restarts(job) == [f"Restart 1 of 10: {job.job_id()} was preempted (its node was lost)"]


@pytest.mark.full_size
@pytest.mark.cpu_bound
def test_keras_fit_evicted_twice_ends_with_the_same_weights(airflow, namespace):
    run = Run.trigger(airflow, "fit")
    job_id = job_id_of(run, "evicted")
    for attempt in (1, 2):
        pause = f"pausing in attempt {attempt}"
        wait_for(pause, lambda pause=pause: pause in run.job_lines("evicted"), 240)
        namespace.evict(namespace.pod(job_id, attempt=attempt))
    assert run.wait() == "success", run.error("evicted")
    assert run.xcom("evicted") == [3, run.xcom("alone")[1]]
    assert sum(line.startswith("Restored") for line in run.job_lines("evicted")) == 2


@pytest.mark.full_size
@pytest.mark.whole_cluster
@pytest.mark.cpu_bound
def test_jax_on_two_nodes_resumes_after_one_is_drained_and_ends_with_equal_weights(
    airflow, namespace
):
    run = Run.trigger(airflow, "group")

    def said(text):
        return [line.partition("] ")[2] for line in run.job_lines("fit") if text in line]

    wait_for("both hosts to pause", lambda: len(said("pausing")) == 2, 240)
    nodes = {pod["spec"]["nodeName"] for pod in namespace.get("pods")}
    assert len(nodes) == 2
    namespace.drain(nodes.pop())
    assert run.wait() == "success", run.error("fit")
    losses, weights = run.xcom("fit"), said("Weights:")
    assert (len(losses), run.task("fit")["try_number"]) == (12, 1)
    assert losses[-1] < losses[0] / 10
    assert len(said("resumes epoch 4")) == 2
    assert weights == [weights[0]] * 2


def test_watch_that_gets_410_lists_again(airflow, storage, proxy):
    job = Obedient(airflow, storage, conn="proxied").ready()
    wait_for("it to defer", lambda: job.run.task("obey")["state"] == "deferred")
    wait_for("the trigger's watches", lambda: len(proxy.open_streams("watch")) >= 3)
    proxy.requests.clear()
    proxy.expire_watches()
    wait_for("new watches", lambda: [kind for _, _, kind in proxy.requests].count("watch") == 3)
    listed = {path.rpartition("/")[2] for _, path, kind in proxy.requests if not kind}
    assert listed == {"jobs", "pods", "events"}
    assert job.end()["attempt"] == 1


@pytest.mark.full_size
@pytest.mark.whole_cluster
def test_tasks_carry_on_for_a_while_without_api_server_and_store(airflow, storage):
    ending = [Obedient(airflow, storage, variant) for variant in ("deferred", "blocking")]
    for job in ending:
        job.ready()
    for job in ending:
        job.tell("end 10")
    for job in ending:
        job.await_line("ending")
    cluster.testbed("stop", "apiserver")
    storage.outage.touch()
    try:
        starting = Obedient(airflow, storage)
        time.sleep(60)
    finally:
        storage.outage.unlink()
        cluster.testbed("start-apiserver")
    assert [job.result()["attempt"] for job in ending] == [1, 1]
    assert starting.end()["attempt"] == 1
    for job in ending:
        stored = JobFiles(storage.bucket, job.job_id()).read_log(1, 0, 0)
        assert any("Trying again" in line for _, lines in stored for line in lines)
        assert sum("cannot be seen for now" in line for line in job.lines()) == 1
