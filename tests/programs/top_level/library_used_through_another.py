"""The function uses NumPy only through scikit-learn."""

import numpy as np
from airflow.sdk import DAG, task
from sklearn.utils import shuffle

np.random.seed(5)
np.set_printoptions(precision=1)


@task.kinetic
def train():
    from sklearn.preprocessing import scale

    return [shuffle(list(range(8))), str(scale([1, 2, 4]))]


with DAG("library_used_through_another"):
    train()
