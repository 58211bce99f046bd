"""Stopping the whole of `make ui` during a task, and starting it again."""

from pathlib import Path

import pytest

from dev.runs import Run
from dev.stack import Stack, wait_for


@pytest.mark.full_size
def test_job_goes_on_and_its_task_succeeds(tmp_path):
    places = tmp_path / "home", Path(__file__).parent / "dags" / "waiting.py"
    try:
        with Stack(*places) as airflow:
            run_id = Run.trigger(airflow, "obedient_blocking", folder=str(tmp_path)).run_id
            wait_for("the job", (tmp_path / "pid").exists)
        with Stack(*places) as airflow:
            run = Run(airflow, "obedient_blocking", run_id)
            wait_for("the next try", lambda: "Attaching to" in str(run.job_lines("obey", 2)))
            pid = (tmp_path / "pid").read_text()
            assert Path("/proc", pid).exists()
            (tmp_path / "end").touch()
            assert run.wait() == "success"
            assert [attempt["state"] for attempt in run.tab("obey")["attempts"]] == ["success"]
    finally:
        (tmp_path / "end").touch()
