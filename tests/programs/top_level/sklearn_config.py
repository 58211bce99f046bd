"""scikit-learn's global configuration is changed."""

import sklearn
from airflow.sdk import DAG, task

sklearn.set_config(assume_finite=True)


@task.kinetic
def train():
    return sklearn.get_config()["assume_finite"]


with DAG("sklearn_config"):
    train()
