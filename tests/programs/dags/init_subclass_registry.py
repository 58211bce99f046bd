"""A base class records its subclasses, which the function never names."""

from typing import ClassVar

from airflow.sdk import DAG, task


class Optimizer:
    known: ClassVar[dict] = {}

    def __init_subclass__(cls, key, **options):
        super().__init_subclass__(**options)
        Optimizer.known[key] = cls


class Sgd(Optimizer, key="sgd"):
    slots = 0


class Adam(Optimizer, key="adam"):
    slots = 2


@task.kinetic
def train():
    return {key: cls.slots for key, cls in Optimizer.known.items()}


with DAG("init_subclass_registry"):
    train()
