"""A call changes a module's constants, whatever their names and first values are."""

import settings
from airflow.sdk import DAG, task

settings.configure()


@task.kinetic
def train():
    return [settings.MAX_TOKENS, settings.BATCH, settings.OPTIMIZER, settings.is_verbose()]


with DAG("settings_module"):
    train()
