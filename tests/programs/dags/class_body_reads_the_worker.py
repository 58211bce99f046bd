"""A class body and a default argument read the worker's environment."""

import os
from dataclasses import dataclass

from airflow.sdk import DAG, task


@dataclass
class Storage:
    region: str = os.environ.get("WORKER_REGION", "unknown")


def bucket(region=os.environ.get("WORKER_REGION", "unknown")):  # noqa: B008
    return f"models-{region}"


@task.kinetic
def train():
    return [Storage.region, Storage().region, bucket()]


with DAG("class_body_reads_the_worker"):
    train()
