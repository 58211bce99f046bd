"""A metaclass numbers its classes and refuses a name that it has seen."""

from airflow.sdk import DAG, task

DATASETS = {}


class Registered(type):
    def __new__(mcs, name, bases, namespace):
        if name in DATASETS:
            raise TypeError(f"{name} is defined twice")
        cls = super().__new__(mcs, name, bases, namespace)
        cls.number = len(DATASETS)
        DATASETS[name] = cls
        return cls


class Digits(metaclass=Registered):
    pass


class Letters(metaclass=Registered):
    pass


@task.kinetic
def train():
    return [Letters.number, list(DATASETS), DATASETS["Letters"] is Letters]


with DAG("metaclass_registry"):
    train()
