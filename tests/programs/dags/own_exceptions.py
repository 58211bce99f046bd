"""The file's exceptions are caught by their base class and survive a copy."""

import copy

from airflow.sdk import DAG, task


class TrainingError(Exception):
    pass


class Diverged(TrainingError):
    def __init__(self, step):
        super().__init__(step)
        self.step = step


def step(number):
    if number == 2:
        raise Diverged(number)


@task.kinetic
def train():
    try:
        for number in range(5):
            step(number)
    except TrainingError as error:
        return [type(error).__name__, copy.deepcopy(error).step]


with DAG("own_exceptions"):
    train()
