"""A module is imported only for what it registers."""

import catalogue
import plugins  # noqa: F401
from airflow.sdk import DAG, task


@task.kinetic
def train():
    return sorted(catalogue.MODELS)


with DAG("plugin_import"):
    train()
