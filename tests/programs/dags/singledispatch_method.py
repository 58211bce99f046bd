"""A method dispatches on its argument."""

from functools import singledispatchmethod

from airflow.sdk import DAG, task


class Encoder:
    @singledispatchmethod
    def encode(self, value):
        return [0]

    @encode.register
    def _(self, value: str):
        return [ord(letter) for letter in value]

    @encode.register
    def _(self, value: int):
        return [value]


@task.kinetic
def train():
    return [Encoder().encode(value) for value in ("hi", 7, None)]


with DAG("singledispatch_method"):
    train()
