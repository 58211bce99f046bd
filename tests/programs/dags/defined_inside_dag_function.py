"""The function, a helper and a class are locals of the `@dag` function."""

from dataclasses import dataclass

from airflow.sdk import dag, task


class Base:
    def describe(self):
        return type(self).__name__


@dag
def defined_inside_dag_function():
    epochs = 3

    @dataclass
    class Config(Base):
        rate: float = 0.5

    def rates(config):
        return [config.rate**epoch for epoch in range(epochs)]

    @task.kinetic
    def train(config):
        return [rates(config), config.describe(), isinstance(config, Config), config == Config(2)]

    train(Config(2))


defined_inside_dag_function()
