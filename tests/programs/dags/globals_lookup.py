"""A helper is looked up in `globals()` by a name that is an argument."""

from airflow.sdk import DAG, task


def halve(rate):
    return rate / 2


@task.kinetic
def train(name):
    return globals()[name](0.5)


with DAG("globals_lookup"):
    train("halve")
