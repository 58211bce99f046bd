"""A task that only returns a value. The peer's imports are paid in a file of its own."""

from airflow.sdk import DAG, task


def echo(number):
    return number


with DAG("no_op_plain"):
    task(echo)(1)

with DAG("no_op_ours"):
    task.kinetic(echo)(1)

with DAG("no_op_cached"):
    task.kinetic(echo, cache=True)(1)

with DAG("no_op_hundred", max_active_tasks=3):
    task.kinetic(echo).expand(number=list(range(100)))
