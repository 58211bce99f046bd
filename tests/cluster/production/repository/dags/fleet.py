"""Jobs for the Kinetic page: one works, one hangs, and one gets no node."""

import time

from airflow.sdk import dag, task

import airflow_provider_kinetic as kinetic


@task.kinetic(kinetic_conn_id="fleet", requirements=[], deferrable=True)
def work():
    for step in range(3600):
        kinetic.log_metrics(step, loss=1 / (step + 1))
        time.sleep(1)


@dag(schedule=None)
def fleet():
    work.override(task_id="busy")()
    work.override(task_id="unplaced", accelerator="gpu-b200")()


@dag(schedule=None)
def fleet_rival():
    @task.kinetic(kinetic_conn_id="rivals", requirements=[], deferrable=True)
    def wasteful():
        time.sleep(3600)

    wasteful()


fleet()
fleet_rival()
