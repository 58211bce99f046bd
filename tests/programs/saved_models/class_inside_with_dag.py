"""A model's class is defined in the `with` block, and the loading task checks its type."""

import pickle
from dataclasses import dataclass
from pathlib import Path

from airflow.sdk import DAG, task

import airflow_provider_kinetic as kinetic

with DAG("class_inside_with_dag"):

    @dataclass
    class Threshold:
        level: float

    @task.kinetic
    def fit():
        (path := kinetic.output_dir() / "model.pickle").write_bytes(pickle.dumps(Threshold(0.5)))
        return path

    @task.kinetic
    def predict(path):
        return pickle.loads(Path(path).read_bytes()) == Threshold(0.5)

    predict(kinetic.Data(fit()))
