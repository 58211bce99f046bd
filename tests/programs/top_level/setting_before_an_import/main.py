"""A module reads another's setting as it is imported, after the file has changed that."""

import limits
from airflow.sdk import DAG, task

limits.BATCH = 8

import schedule  # noqa: E402


@task.kinetic
def train():
    return schedule.STEPS


with DAG("setting_before_an_import"):
    train()
