"""Waiting for a job, in a worker and in the triggerer."""

import os
import signal
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from dev.runs import Run
from dev.stack import wait_for
from tests.sizes import IS_FULL_SIZE
from tests.stalls import stalled

both_ways = pytest.mark.parametrize("mode", ["blocking", "deferred"])


def start(airflow, dag_id, folder):
    """Return the run and its function's process id, once the job's log is being followed."""
    run = Run.trigger(airflow, dag_id, folder=str(folder))
    (folder / "say ready").touch()
    wait_for("the job's first line", lambda: "ready" in run.job_lines("obey"))
    return run, (folder / "pid").read_text()


def await_exit(pid):
    wait_for("the job to stop", lambda: not Path("/proc", pid).exists(), timeout=30)


@both_ways
def test_printed_line_reaches_the_log_api_within_two_seconds(airflow, tmp_path, mode):
    run, _ = start(airflow, f"obedient_{mode}", tmp_path)
    assert run.task("obey")["state"] == {"blocking": "running", "deferred": "deferred"}[mode]
    delays = []
    for word in "abcde":
        began = time.monotonic()
        (tmp_path / f"say {word}").touch()
        wait_for(word, lambda word=word: word in run.job_lines("obey"))
        delays.append(time.monotonic() - began)
    print("Seconds:", delays)
    (tmp_path / "end").touch()
    assert run.wait() == "success"
    assert sorted(delays)[2] < 2
    printed = [line for line in run.lines_from_start("obey")[1:] if "file(s)" not in line]
    assert printed == ["ready", *"abcde"]
    assert ("e" in run.log_tail("obey")) == (mode == "deferred")


@both_ways
def test_clear_stops_the_job_and_starts_a_new_one(airflow, tmp_path, mode):
    run, pid = start(airflow, f"obedient_{mode}", tmp_path)
    run.clear()
    await_exit(pid)
    (tmp_path / "end").touch()
    assert run.wait() == "success"
    assert run.tab("obey", try_number=1)["reason"].endswith("because its task was cleared.")
    assert not run.lines_from_start("obey")[0].endswith(run.xcom("obey"))


# No request can be timed this well. A clear at the moment of deferring leaves this in the row.
LEAVE_NEXT_METHOD = """
    CREATE TRIGGER leave_next_method AFTER UPDATE OF state ON task_instance
    WHEN NEW.run_id = '%s' AND NEW.state = 'scheduled' AND NEW.next_method IS NULL
    BEGIN UPDATE task_instance SET next_method = 'execute_complete' WHERE id = NEW.id; END
"""


@pytest.mark.skipif("KINETIC_TEST_DATABASE" in os.environ, reason="It needs SQLite.")
def test_task_that_is_cleared_as_it_defers_starts_a_new_job(airflow, tmp_path):
    run, pid = start(airflow, "obedient_deferred", tmp_path)
    first_job = run.pointer("obey")["job_id"]
    with closing(sqlite3.connect(airflow.home / "airflow.db", timeout=60)) as database:
        database.execute(LEAVE_NEXT_METHOD % run.run_id)
        try:
            run.clear()
            await_exit(pid)
            (tmp_path / "end").touch()
            assert run.wait() == "success", run.error("obey", try_number=2)
        finally:
            database.execute("DROP TRIGGER leave_next_method")
    assert run.pointer("obey")["job_id"] != first_job


@pytest.mark.parametrize(
    ("mode", "state", "said"),
    [
        ("blocking", "success", "was marked as successful"),
        ("deferred", "failed", "failed or was marked as failed"),
    ],
)
def test_marking_the_task_stops_the_job(airflow, tmp_path, mode, state, said):
    run, pid = start(airflow, f"obedient_{mode}", tmp_path)
    airflow.request("PATCH", f"{run.path}/taskInstances/obey", {"new_state": state})
    at_once = run.tab("obey")
    assert at_once["state"] in ("stopping", "stopped")
    assert said in at_once["reason"]
    await_exit(pid)
    assert run.wait() == state
    wait_for("the last commit", lambda: run.outputs("obey") == {"saved.txt": 0})
    assert run.tab("obey")["reason"] == f"The job was stopped because its task {said}."


def test_sweeper_stops_the_job_of_a_dead_worker_that_has_no_retry(airflow, tmp_path):
    run, pid = start(airflow, "obedient_blocking", tmp_path)
    os.kill(run.task("obey")["pid"], signal.SIGKILL)
    assert run.wait() == "failed"
    wait_for("the job to stop", lambda: not Path("/proc", pid).exists())
    assert run.tab("obey")["reason"].endswith("its task failed or was marked as failed.")
    assert "The Kinetic sweeper has started" in (airflow.home / "triggerer.log").read_text()


@both_ways
def test_execution_timeout_stops_the_job(airflow, tmp_path, mode):
    run = Run.trigger(airflow, f"timeout_{mode}", folder=str(tmp_path))
    assert run.wait() == "failed"
    assert run.error("obey").startswith("AirflowTaskTimeout")
    await_exit((tmp_path / "pid").read_text())


def test_last_lines_reach_the_tasks_log_though_the_triggerer_is_slow_to_read_them(
    airflow, tmp_path
):
    run = Run.trigger(airflow, "last_words", folder=str(tmp_path))
    wait_for("most lines", lambda: "118" in str(run.job_lines("talk")[-1:]))
    time.sleep(8)  # From then on, the trigger fires as soon as the job ends.
    # This process writes the log, and its child runs the triggers.
    with stalled(airflow, "triggerer", os.kill):
        (tmp_path / "end").touch()
        time.sleep(6)
    assert run.wait() == "success"
    assert [line.split()[0] for line in run.lines_from_start("talk")[1:]] == list(
        map(str, range(129))
    )
    stored_at, opening, *last_lines, closing = run.log_tail("talk")
    assert (opening[:9], closing) == ("::group::", "::endgroup::")
    assert [line.split()[0] for line in last_lines] == list(map(str, range(109, 129)))
    assert list(Path(stored_at.split()[-1]).glob("*.log"))


def test_job_that_ends_just_after_deferring_succeeds_every_time(airflow):
    count = 100 if IS_FULL_SIZE else 20  # More than the 16 that Airflow runs at once.
    run = Run.trigger(airflow, "brief", count=count)
    run.wait(timeout=800)
    assert [task["state"] for task in run.tasks("brief")] == ["success"] * count
    assert run.xcom("brief", map_index=count - 1) == count - 1
