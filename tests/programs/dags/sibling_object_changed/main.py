"""The DAG file changes an object in another module, whose own code reads it."""

import schedule
from airflow.sdk import DAG, task

schedule.config.rate = 0.5


@task.kinetic
def train():
    return schedule.rates()


with DAG("sibling_object_changed"):
    train()
