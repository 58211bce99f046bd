"""NumPy is seeded, and shuffles an array and a list exactly once."""

import numpy as np
from airflow.sdk import DAG, task

np.random.seed(3)
ROWS, NAMES = np.arange(6), list("abcdef")
np.random.shuffle(ROWS)
np.random.shuffle(NAMES)


@task.kinetic
def train():
    return [ROWS.tolist(), NAMES, np.random.rand()]


with DAG("numpy_seed_and_shuffle"):
    train()
