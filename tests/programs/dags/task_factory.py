"""A factory makes the tasks, each with a closure of its own."""

from airflow.sdk import DAG, task


def make_task(name, factor):
    @task.kinetic(task_id=name)
    def scale(x):
        return x * factor

    return scale


with DAG("task_factory"):
    make_task("triple", 3)(make_task("double", 2)(7))
