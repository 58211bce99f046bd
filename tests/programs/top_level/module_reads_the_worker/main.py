"""A decorator's argument comes from a module that reads the worker's environment."""

import site_settings
from airflow.sdk import DAG, task


def tagged(tag):
    return lambda function: lambda: [tag, function()]


@tagged(site_settings.REGION)
def bucket():
    return site_settings.BUCKET


@task.kinetic
def train():
    return bucket()


with DAG("module_reads_the_worker"):
    train()
