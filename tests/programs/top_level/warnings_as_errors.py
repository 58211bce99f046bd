"""A warning of the file's own category is an error."""

import warnings

from airflow.sdk import DAG, task


class Unstable(UserWarning):
    pass


warnings.filterwarnings("error", category=Unstable)


@task.kinetic
def train():
    try:
        warnings.warn("loss is rising", Unstable, stacklevel=1)
    except Unstable:
        return "stopped"
    return "went on"


with DAG("warnings_as_errors"):
    train()
