"""The DAGs of the tutorial and the guides do what those pages say."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from uv import find_uv_bin

from dev.runs import Run
from dev.stack import free_port, wait_for


def preempt_in_training(run):
    def is_training():
        store = run.stack.home / "kinetic" / "jobs" / run.tab("train").get("id", "none")
        return run.tab("train").get("metrics") or (store / "commits" / "manifests").exists()

    wait_for("the first steps", is_training)
    command = [sys.executable, "-m", "airflow_provider_kinetic", "jobs", "preempt"]
    subprocess.run([*command, run.tab("train")["id"]], env=run.stack.env, check=True)


def test_first_dag_learns_the_slope_of_its_points(airflow):
    run = Run.trigger(airflow, "first")
    assert run.wait() == "success", run.error("train")
    assert run.xcom("predict") == 20


def test_preempted_loop_ends_with_the_weight_of_one_left_alone(airflow):
    run = Run.trigger(airflow, "spot", steps=150)
    preempt_in_training(run)
    assert run.wait() == "success", run.error("train")
    state = json.loads(Path(run.xcom("train")).read_text())
    assert state == {"step": 150, "weight": pytest.approx(3 * (1 - 0.99**150))}
    first, second = (line for line in run.job_lines("train") if line.startswith("Starting at"))
    assert first == "Starting at step 0" != second
    assert run.task("train")["try_number"] == 1


@pytest.mark.full_size
def test_stuck_loader_is_named_and_the_retry_resumes(airflow):
    run = Run.trigger(airflow, "stuck")
    assert run.wait() == "success"
    assert run.error("train").startswith("Stalled")
    assert "a thread of host 0 waits in `wait` at stuck/stuck.py:16" in run.error("train")
    assert run.xcom("train") == 50


@pytest.fixture
def mlflow_server(tmp_path):
    port = free_port()
    command = [find_uv_bin(), "tool", "run", "mlflow==3.19.0", "server", f"--port={port}"]
    env = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    env["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)

    def is_up():
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    with subprocess.Popen([*command, "--workers=1"], cwd=tmp_path, env=env) as server, client:
        try:
            wait_for("MLflow", is_up, timeout=400)
            yield client
        finally:
            server.terminate()


@pytest.mark.full_size
def test_mlflow_has_one_run_across_a_restart_and_the_tab_links_to_it(airflow, mlflow_server):
    url = str(mlflow_server.base_url).rstrip("/")
    extra = {"target": "local", "env": {"MLFLOW_DISABLE_TELEMETRY": "true"}}
    body = {"connection_id": "kinetic_default", "conn_type": "kinetic", "extra": json.dumps(extra)}
    airflow.request("POST", "/connections", body)
    try:
        run = Run.trigger(airflow, "tracked", tracking_uri=url, steps=150)
        preempt_in_training(run)
        assert run.wait() == "success", run.error("train")
    finally:
        airflow.request("DELETE", "/connections/kinetic_default")
    assert len(run.tab("train")["attempts"]) == 2
    api = "/api/2.0/mlflow"
    [found] = mlflow_server.post(f"{api}/runs/search", json={"experiment_ids": ["1"]}).json()[
        "runs"
    ]
    assert (found["info"]["run_id"], found["info"]["status"]) == (run.xcom("train"), "FINISHED")
    query = {"run_id": run.xcom("train"), "metric_key": "loss", "max_results": 1000}
    points = mlflow_server.get(f"{api}/metrics/get-history", params=query).json()["metrics"]
    assert sorted(point["step"] for point in points) == list(range(1, 151))
    query = {"run_id": run.run_id, "task_id": "train"}
    links = airflow.request("GET", "/kinetic/dags/tracked/resources", **query)["links"]
    assert links == [[f"{url}/#/experiments/1/runs/{run.xcom('train')}", "MLflow"]]
