"""A job that runs until a person clears or marks its task."""

import time

from airflow.sdk import dag, task

import airflow_provider_kinetic as kinetic


@task.kinetic(kinetic_conn_id="pods", requirements=[])
def train():
    kinetic.log_metrics(1, loss=0.5)
    time.sleep(1800)


@dag(schedule=None)
def overruled():
    train()


overruled()
