"""Tasks that never start, as their pool has no slot. A test gives them jobs of its own making."""

import os
import time

from airflow.sdk import dag, task

COUNT = 200 if os.environ.get("KINETIC_TEST_FULL_SIZE") == "1" else 4


@task(pool="parking")
def train(number):
    pass


@dag
def parked():
    train.expand(number=list(range(COUNT)))


@dag
def parked_too():
    train.expand(number=list(range(5)))


@dag
def beating():
    @task
    def sleep():
        time.sleep(1800)

    sleep()


parked(), parked_too(), beating()
