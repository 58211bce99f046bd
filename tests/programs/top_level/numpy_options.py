"""NumPy's options are set in a loop and under a condition on the worker's variable."""

import os

import numpy as np
from airflow.sdk import DAG, task

for kind in ("divide", "over"):
    np.seterr(**{kind: "raise"})
if os.environ["WORKER_REGION"].startswith("europe"):
    np.set_printoptions(precision=2)
else:
    np.set_printoptions(precision=5)


@task.kinetic
def train():
    return [np.geterr(), str(np.array([1 / 3]))]


with DAG("numpy_options"):
    train()
