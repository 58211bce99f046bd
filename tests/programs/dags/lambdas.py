"""Lambdas are globals, members of a table and arguments."""

from collections import defaultdict

from airflow.sdk import DAG, task

LIMIT = 6


def clip(x):
    return min(x, LIMIT)


ACTIVATIONS = {"relu": lambda x: max(x, 0), "relu6": lambda x: clip(max(x, 0))}
COUNTS = defaultdict(lambda: LIMIT)


@task.kinetic
def train(transform):
    return [{name: f(9) for name, f in ACTIVATIONS.items()}, COUNTS["new"], transform(10)]


with DAG("lambdas"):
    train(lambda x: clip(x) + 1)
