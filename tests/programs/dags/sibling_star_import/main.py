"""Names come from a star import, and one of them is replaced."""

from airflow.sdk import DAG, task
from defaults import *  # noqa: F403

EPOCHS = 9


@task.kinetic
def train():
    return [EPOCHS, RATE, total_steps(EPOCHS)]  # noqa: F405


with DAG("sibling_star_import"):
    train()
