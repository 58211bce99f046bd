"""The DAG file registers an implementation with a sibling module's function."""

from airflow.sdk import DAG, task
from summaries import summarise


class Run:
    loss = 0.25


@summarise.register
def _(value: Run):
    return f"loss {value.loss}"


@task.kinetic
def train():
    return [summarise(Run()), summarise(3)]


with DAG("singledispatch_of_sibling"):
    train()
