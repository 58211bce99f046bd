"""Log to one MLflow run, however often the job restarts."""

import json
import time

from airflow.sdk import Param, dag, task

import airflow_provider_kinetic as kinetic


@task.kinetic(env_vars={"MLFLOW_TRACKING_URI": "{{ params.tracking_uri }}"}, spot=True, retries=2)
def train(steps: int, run_id: str) -> str:
    import mlflow

    checkpoint = kinetic.output_dir() / "checkpoint.json"
    state = {"mlflow_run": None, "step": 0}
    if checkpoint.exists():
        state = json.loads(checkpoint.read_text())

    def save() -> None:
        checkpoint.write_text(json.dumps(state))
        kinetic.commit()

    mlflow.set_experiment("kinetic")
    # With no id this starts a run. With one, it goes on with that run.
    with mlflow.start_run(state["mlflow_run"], tags={"airflow_run": run_id}) as run:
        state["mlflow_run"] = run.info.run_id
        save()  # At once, or an early restart would start a second run.
        while state["step"] < steps:
            time.sleep(0.1)  # Your training step goes here.
            state["step"] += 1
            mlflow.log_metric("loss", 1 / state["step"], step=state["step"])
            kinetic.log_metrics(state["step"], loss=1 / state["step"])  # For the Kinetic tab.
            if kinetic.preempted():
                save()
                mlflow.end_run("KILLED")  # Or the run would look finished until the restart.
                break
            if state["step"] % 100 == 0:
                save()
    return run.info.run_id


@dag(
    schedule=None,
    params={"tracking_uri": Param(type="string"), "steps": Param(type="integer", minimum=1)},
)
def tracked(tracking_uri: str = "http://127.0.0.1:5000", steps: int = 300) -> None:
    train(steps)


tracked()
