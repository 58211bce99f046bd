"""The task's decorator has another name, and one is applied by a call."""

from airflow.sdk import DAG, task

patient_task = task.kinetic(retries=5)


def fit(rate):
    return rate / 2


@patient_task
def report(rate):
    return [rate, fit(rate)]


with DAG("own_task_decorator"):
    report(task.kinetic(fit)(0.5))
