"""Helpers carry attributes that were set after their definition."""

from airflow.sdk import DAG, task


def accuracy(hits, total):
    accuracy.calls += 1
    return hits / total


accuracy.calls = 10
accuracy.higher_is_better = True
accuracy.__name__ = "top_1"


@task.kinetic
def train():
    return [accuracy(1, 4), accuracy.calls, accuracy.higher_is_better, accuracy.__name__]


with DAG("function_attributes"):
    train()
