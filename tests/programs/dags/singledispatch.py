"""Implementations are registered by annotation, by decorator and by a call."""

from fractions import Fraction
from functools import singledispatch

from airflow.sdk import DAG, task


class Batch:
    rows = 4


@singledispatch
def size(value):
    return 1


@size.register
def _(value: list):
    return sum(map(size, value))


@size.register(Batch)
def _(value):
    return value.rows


size.register(str, len)


@task.kinetic
def train():
    return [size(Fraction(1)), size("abc"), size([Batch(), "ab", [0]])]


with DAG("singledispatch"):
    train()
