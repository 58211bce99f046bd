"""Commands, and the habits of @task, under a real scheduler and triggerer."""

from pathlib import Path

import pytest

from dev.runs import Run


@pytest.fixture(scope="module")
def runs(airflow):
    """Start every run at once, as each spends most of its time waiting."""
    started = {
        dag_id: Run.trigger(airflow, dag_id) for dag_id in ("commands", "context", "verdicts")
    }
    started["script"] = Run.trigger(airflow, "script", steps=30)
    body = {"dag_run_id": "dated", "logical_date": "2026-03-01T00:00:00Z", "conf": {"rate": 1e-3}}
    airflow.request("POST", "/dags/context/dagRuns", body)
    started["dated"] = Run(airflow, "context", "dated")
    for run in started.values():
        run.wait()
    return started


def test_example_script_goes_on_from_the_model_of_the_task_before(runs):
    run = runs["script"]
    assert run.wait() == "success", run.error("train") + run.error("train_more")
    first, second = (
        float(Path(run.xcom(t), "slope.txt").read_text()) for t in ("train", "train_more")
    )
    assert 1 < first < 2.9 < second < 3
    assert f"Starting from {first:.3f}" in run.job_lines("train_more")


def test_mapped_command_defers_and_its_retry_gets_its_commit(runs):
    run = runs["commands"]
    ends = {ti["map_index"]: (ti["state"], ti["try_number"]) for ti in run.tasks("each")}
    assert ends == {0: ("success", 2), 1: ("failed", 1)}
    assert any("DEFERRED" in entry["event"] for entry in run.log("each", map_index=0))
    error = run.error("each", map_index=0)
    assert error == "RemoteError: The command exited with code 7.\n\nIts last lines:\nno luck"
    assert Path(run.xcom("each", map_index=0), "first").read_text() == "{{ not a template }}\n"
    assert "ConfigurationError: command is one string" in run.error("each", map_index=1)


def test_function_gets_the_context_that_a_plain_task_gets(runs):
    run = runs["dated"]
    assert run.wait() == "success", run.error("job")
    assert run.xcom("job") == run.xcom("plain")
    assert run.xcom("job")[1] == repr({"on": False, "rate": 1e-3, "layers": [1, 2]})
    assert "this run has no logical date" in runs["context"].error("job")


@pytest.mark.parametrize("mode", ["blocking", "deferred"])
def test_function_skips_its_task_or_fails_it_without_a_retry(runs, mode):
    run = runs["verdicts"]
    ends = {ti["map_index"]: (ti["state"], ti["try_number"]) for ti in run.tasks(mode)}
    assert ends == {0: ("skipped", 1), 1: ("failed", 1)}
    assert "no new data" in str(run.log(mode, map_index=0))
    assert ": stopped on cpu" in run.summary(mode, map_index=0)[0]
    error = run.error(mode, map_index=1)
    assert error.startswith("RemoteError: AirflowFailException: bad data\n")
