"""Hydra builds the file's class from its dotted name."""

from airflow.sdk import DAG, task
from hydra.utils import instantiate


class Warmup:
    def __init__(self, steps):
        self.steps = steps


@task.kinetic
def train():
    made = instantiate({"_target_": f"{Warmup.__module__}.Warmup", "steps": 5})
    return [made.steps, isinstance(made, Warmup)]


with DAG("hydra_instantiate"):
    train()
