"""Forked processes see a global that the function has just set."""

import multiprocessing

from airflow.sdk import DAG, task

TABLE = None


def look_up(key):
    return TABLE[key]


@task.kinetic
def train():
    global TABLE
    TABLE = {"a": 1, "b": 2}
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(look_up, "ab")


with DAG("pool_fork"):
    train()
