"""Variables are set in every usual way, and one under a name that is computed."""

import os

from airflow.sdk import DAG, task

os.environ["RUN_NAME"] = f"run-{os.environ['WORKER_REGION']}"
os.environ.setdefault("RUN_EPOCHS", "3")
os.environ.update(RUN_RATE="0.1")
for name, value in {"RUN_WIDTH": 8}.items():
    os.environ[name] = str(value)
os.environ["run_stage".upper()] = "fit"


@task.kinetic
def train():
    return {name: value for name, value in os.environ.items() if name.startswith("RUN_")}


with DAG("environment_variables"):
    train()
