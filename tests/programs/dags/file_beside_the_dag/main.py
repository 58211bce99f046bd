"""The function reads files by a relative path and by its own file's path."""

import tomllib
from pathlib import Path

from airflow.sdk import DAG, task


@task.kinetic
def train():
    beside = Path(__file__).with_name("labels.txt").read_text().split()
    return [beside, tomllib.loads(Path("configs/small.toml").read_text())]


with DAG("file_beside_the_dag"):
    train()
