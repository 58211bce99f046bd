"""Helpers share globals, and one of these is first bound in the job."""

from airflow.sdk import DAG, task

STEP = 0
HISTORY = ALIAS = []


def load():
    global MODEL
    MODEL = {"weight": 2}


def step():
    global STEP
    STEP += 1
    HISTORY.append(STEP * MODEL["weight"])


@task.kinetic
def train():
    load()
    step()
    step()
    return [STEP, ALIAS]


with DAG("global_state"):
    train()
