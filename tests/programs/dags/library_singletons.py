"""Objects that a library holds are still the library's own."""

import dataclasses
import random
from dataclasses import MISSING
from random import randint, seed

from airflow.sdk import DAG, task


@dataclasses.dataclass
class Config:
    width: int


@task.kinetic
def train():
    seed(1)
    first = random.randint(0, 10**6)
    random.seed(1)
    return [first, randint(0, 10**6), dataclasses.fields(Config)[0].default is MISSING]


with DAG("library_singletons"):
    train()
