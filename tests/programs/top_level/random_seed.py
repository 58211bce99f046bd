"""The file seeds Python's generator and draws from it, so the function gets the next numbers."""

import random

from airflow.sdk import DAG, task

random.seed(0)
HELD_OUT = random.sample(range(100), 3)


@task.kinetic
def train():
    return [HELD_OUT, random.random()]


with DAG("random_seed"):
    train()
