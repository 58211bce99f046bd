"""Statements that the function does not need work only on the worker."""

import os

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG, task

print("Parsing in", os.environ["WORKER_REGION"])


class Announce(EmptyOperator):
    region = os.environ["WORKER_REGION"]


def steps(examples, batch):
    return -(-examples // batch)


@task.kinetic
def train():
    return steps(1000, 64)


with DAG("rest_of_file_stays_behind"):
    train()
