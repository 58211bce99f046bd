"""Commands, and the habits of @task, under a real scheduler and triggerer."""

from pathlib import Path

from dev.runs import Run


def test_example_script_goes_on_from_the_model_of_the_task_before(airflow):
    run = Run.trigger(airflow, "script", steps=30)
    assert run.wait() == "success", run.error("train") + run.error("train_more")
    first, second = (
        float(Path(run.xcom(t), "slope.txt").read_text()) for t in ("train", "train_more")
    )
    assert 1 < first < 2.9 < second < 3
    assert f"Starting from {first:.3f}" in run.job_lines("train_more")


def test_mapped_command_defers_and_its_retry_gets_its_commit(airflow):
    run = Run.trigger(airflow, "commands")
    assert run.wait() == "failed"
    ends = {ti["map_index"]: (ti["state"], ti["try_number"]) for ti in run.tasks("each")}
    assert ends == {0: ("success", 2), 1: ("failed", 1)}
    assert any("DEFERRED" in entry["event"] for entry in run.log("each", map_index=0))
    error = run.error("each", map_index=0)
    assert error == "RemoteError: The command exited with code 7.\n\nIts last lines:\nno luck"
    assert Path(run.xcom("each", map_index=0), "first").read_text() == "{{ not a template }}\n"
    assert "ConfigurationError: command is one string" in run.error("each", map_index=1)


def test_function_gets_the_context_that_a_plain_task_gets(airflow):
    Run.trigger(airflow, "context", "undated").wait()
    body = {"dag_run_id": "dated", "logical_date": "2026-03-01T00:00:00Z", "conf": {"rate": 1e-3}}
    airflow.request("POST", "/dags/context/dagRuns", body)
    run = Run(airflow, "context", "dated")
    assert run.wait() == "success", run.error("job")
    assert run.xcom("job") == run.xcom("plain")
    assert run.xcom("job")[1] == repr({"on": False, "rate": 1e-3, "layers": [1, 2]})
    assert "this run has no logical date" in Run(airflow, "context", "undated").error("job")
