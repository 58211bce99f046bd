"""Other decorators of Airflow's stand above the task's own."""

from airflow.sdk import DAG, setup, task, task_group


def always(context):
    return True


@setup
@task.run_if(always)
@task.kinetic(retries=3, task_id="warm_up")
def train(steps):
    return steps * 2


@task_group
def preparation():
    train(21)


with DAG("airflow_decorators_stacked"):
    preparation()
