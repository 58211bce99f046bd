"""A helper is found through a folder that the DAG file adds to the import path."""

import sys
from pathlib import Path

from airflow.sdk import DAG, task

sys.path.insert(0, str(Path(__file__).parent / "vendored"))
from smoothing import smooth


@task.kinetic
def train():
    return smooth([4, 2, 6])


with DAG("path_extended"):
    train()
