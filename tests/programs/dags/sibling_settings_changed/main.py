"""The DAG file changes a package's settings, which only another of its modules reads."""

from airflow.sdk import DAG, task
from project import loop, settings

settings.BATCH = 8
settings.OPTIMIZER["rate"] = 0.5


@task.kinetic
def train():
    return loop.plan()


with DAG("sibling_settings_changed"):
    train()
