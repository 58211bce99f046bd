"""A decorator is an object with state, which the worker has already changed."""

import functools

from airflow.sdk import DAG, task


class Counted:
    def __init__(self, function):
        functools.update_wrapper(self, function)
        self.function, self.calls = function, 0

    def __call__(self, *args):
        self.calls += 1
        return self.function(*args)


@Counted
def loss(error):
    return error**2


BASELINE = loss(3)


@task.kinetic
def train():
    return [BASELINE, loss(2), loss.calls, loss.__name__]


with DAG("decorator_is_a_class"):
    train()
