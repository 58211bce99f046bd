"""Arrays, a seeded generator and a vectorized helper are globals."""

import numpy as np
from airflow.sdk import DAG, task

RNG = np.random.default_rng(3)
WEIGHTS = RNG.normal(size=4)


@np.vectorize
def relu(x):
    return max(x, 0.0)


@task.kinetic
def train(inputs):
    return [relu(inputs * WEIGHTS).tolist(), int(RNG.integers(1000))]


with DAG("numpy_values"):
    train(np.arange(4.0))
