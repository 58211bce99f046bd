"""A class's attributes are changed by a loop and by a function, with a value of the worker."""

import os

from airflow.sdk import DAG, task


class Settings:
    region = None
    epochs = 1
    legacy = True


def configure():
    Settings.region = os.environ["WORKER_REGION"]
    del Settings.legacy


configure()
for name, value in {"epochs": 20, "seed": 7}.items():
    setattr(Settings, name, value)


@task.kinetic
def train():
    return [Settings.region, Settings.epochs, Settings.seed, hasattr(Settings, "legacy")]


with DAG("class_attribute_from_the_worker"):
    train()
