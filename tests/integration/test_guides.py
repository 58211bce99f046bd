"""The DAGs of the tutorial and the guides do what those pages say."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from uv import find_uv_bin

from dev.runs import Run
from dev.stack import Stack, free_port, wait_for
from tests.examples import DAGS


def preempt_in_training(run, task_id="train", timeout=120):
    def is_training():
        assert run.final_state() is None, run.error(task_id)
        store = run.stack.home / "kinetic" / "jobs" / run.tab(task_id).get("id", "none")
        return run.tab(task_id).get("metrics") or (store / "commits" / "manifests").exists()

    wait_for("the first steps", is_training, timeout)
    command = [sys.executable, "-m", "airflow_provider_kinetic", "jobs", "preempt"]
    subprocess.run([*command, run.tab(task_id)["id"]], env=run.stack.env, check=True)


def test_first_dag_learns_the_slope_of_its_points(airflow):
    run = Run.trigger(airflow, "first")
    assert run.wait() == "success", run.error("train")
    assert run.xcom("predict") == 20


def test_decorated_script_makes_the_model_that_the_plain_one_makes(airflow, tmp_path):
    run = Run.trigger(airflow, "fit_points")
    guide = (DAGS.parent / "docs/guides/script-to-task.md").read_text()
    [script] = re.findall(r'(?s)```python title="train.py"\n(.*?)```', guide)
    shutil.copy(DAGS / "decorated/points.csv", tmp_path)
    plain = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert run.wait() == "success", run.error("main")
    assert Path(run.xcom("main")).read_text() == (tmp_path / "model.json").read_text()
    assert json.loads(Path(run.xcom("main")).read_text()) == pytest.approx([2, 1], abs=0.1)
    line = plain.stderr.decode().strip()
    assert line in run.job_lines("main")
    assert guide.count(line) == 2


def trained(run):
    """Return the id of a run's job, and its steps and weight."""
    assert run.wait() == "success", run.error("train")
    model = Path(run.xcom("train"))
    return model.parent.name, json.loads(model.read_text())


def test_traced_run_goes_on_from_an_earlier_job(airflow):
    first, model = trained(Run.trigger(airflow, "traced"))
    # Each step leaves nine tenths of the way to 3, the mean of the readings.
    assert model == [10, pytest.approx(3 * (1 - 0.9**10))]
    run = Run.trigger(airflow, "traced", resume_from=first, rate=0.2, steps=20)
    assert trained(run)[1] == [20, pytest.approx(3 * (1 - 0.9**10 * 0.8**10))]


@pytest.mark.full_size
def test_traced_runs_are_compared_repeated_kept_and_pruned(tmp_path):
    """In an Airflow of its own, as a prune covers the whole store."""
    shutil.copytree(DAGS / "traced", tmp_path / "dags" / "traced")
    with Stack(tmp_path / "home", tmp_path / "dags") as stack:

        def jobs(*words):
            command = [sys.executable, "-m", "airflow_provider_kinetic", "jobs", *words]
            return subprocess.check_output(command, env=stack.env, text=True)

        slow, _ = trained(Run.trigger(stack, "traced"))
        fast, model = trained(Run.trigger(stack, "traced", rate=0.2))
        assert re.search(r"rate +0.2\n +steps +10\n", jobs("provenance", fast))
        assert jobs("diff", slow, fast).strip() == "Arguments\n  rate: 0.1 -> 0.2"

        outputs = stack.home / "kinetic" / "outputs"
        jobs("rerun", fast, "--yes")
        [again] = (path for path in outputs.iterdir() if path.name not in (slow, fast))
        assert json.loads((again / "model.json").read_text()) == model

        longer, _ = trained(Run.trigger(stack, "traced", resume_from=fast, rate=0.2, steps=20))
        assert fast in jobs("provenance", longer)
        jobs("keep", longer)
        jobs("prune", "--older-than=0", "--outputs", "--yes")
        assert {path.parent.name for path in outputs.glob("*/model.json")} == {fast, longer}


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
@pytest.mark.timeout(1500)
@pytest.mark.usefixtures("tiny_models")
def test_preempted_chat_model_learns_its_answers_and_keeps_its_template(airflow):
    run = Run.trigger(airflow, "chat")
    preempt_in_training(run, "fine_tune", timeout=600)
    assert run.wait(timeout=800) == "success", run.error("fine_tune") + run.error("ask")
    assert run.xcom("ask") == "Trains to Toffee Cross leave from platform 8."
    log = "\n".join(run.job_lines("fine_tune"))
    assert "Restored output_dir() from commit" in log
    assert run.task("fine_tune")["try_number"] == 1
    adapter = Path(run.xcom("fine_tune"))
    assert "{% generation %}{{ message.content }}" in (adapter / "chat_template.jinja").read_text()
    # 24 chats in batches of 4, six times, are 36 steps. A fresh start would log step 5 again.
    assert (adapter.with_name("checkpoints") / "checkpoint-36").is_dir()
    assert log.count("'grad_norm'") == 36 // 5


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
