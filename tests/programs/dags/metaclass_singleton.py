"""A singleton that the worker made stays the only one."""

from typing import ClassVar

from airflow.sdk import DAG, task


class Singleton(type):
    instances: ClassVar[dict] = {}

    def __call__(cls):
        if cls not in Singleton.instances:
            Singleton.instances[cls] = super().__call__()
        return Singleton.instances[cls]


class Settings(metaclass=Singleton):
    precision = "float32"


SETTINGS = Settings()
SETTINGS.precision = "bfloat16"


@task.kinetic
def train():
    return [Settings().precision, Settings() is SETTINGS]


with DAG("metaclass_singleton"):
    train()
