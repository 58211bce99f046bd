"""A cached task. Each call of its function adds a line to a file."""

import os
import time
from pathlib import Path

from airflow.sdk import DAG, Asset, task

import airflow_provider_kinetic as kinetic

with DAG("cached"):
    # As an argument, the folder would be an input, which the job must not change.
    @task.kinetic(
        cache=True,
        deferrable=True,
        env_vars={"FOLDER": "{{ params.folder }}"},
        outlets=[Asset("cached_model")],
    )
    def train(text):
        folder = os.environ["FOLDER"]
        with Path(folder, "calls").open("a") as file:
            print(text, file=file)
        while not Path(folder, "go").exists():
            time.sleep(0.05)
        kinetic.log_metrics(loss=0.5)
        (model := kinetic.output_dir() / "model").write_text(text)
        return model

    train("{{ params.text }}")
