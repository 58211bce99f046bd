"""Annotations of the function and of a helper name Airflow and pendulum."""

import pendulum
from airflow.sdk import DAG, Context, task


def label(context: Context | None = None, when: pendulum.DateTime | None = None) -> str:
    return "manual" if context is None and when is None else "scheduled"


@task.kinetic
def train(start: pendulum.DateTime) -> list[str]:
    return [label(), start.isoformat()]


with DAG("annotations_name_airflow"):
    train(pendulum.datetime(2025, 3, 1))
