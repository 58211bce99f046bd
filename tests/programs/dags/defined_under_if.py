"""The worker's environment chooses between definitions."""

import os

from airflow.sdk import DAG, task

if os.environ.get("WORKER_REGION", "").startswith("europe"):
    from statistics import median as average

    def retention():
        return 30

    class Store:
        name = "eu"
else:
    from statistics import mean as average

    def retention():
        return 365

    class Store:
        name = "us"


@task.kinetic
def train():
    return [retention(), Store.name, average([1, 2, 9])]


with DAG("defined_under_if"):
    train()
