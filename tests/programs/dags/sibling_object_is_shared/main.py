"""The function and a sibling module use one tracker and one sentinel."""

from airflow.sdk import DAG, task
from tracking import MISSING, best, tracker, value_or


@task.kinetic
def train():
    for loss in (0.9, 0.4, 0.6):
        tracker.losses.append(loss)
    return [best(), value_or(MISSING, "default") == "default"]


with DAG("sibling_object_is_shared"):
    train()
