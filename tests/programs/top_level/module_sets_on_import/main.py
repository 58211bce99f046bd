"""The file takes one constant from a module, whose import also changes NumPy."""

import numpy as np
from airflow.sdk import DAG, task
from constants import WIDTH


@task.kinetic
def train():
    return str(np.ones(WIDTH) / 3)


with DAG("module_sets_on_import"):
    train()
