"""The function has decorators of its own under the task's."""

import functools

from airflow.sdk import DAG, task


def repeated(times):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return [function(*args, **kwargs) for _ in range(times)]

        return wrapper

    return decorate


def rounded(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return round(function(*args, **kwargs), 2)

    return wrapper


@task.kinetic
@repeated(times=2)
@rounded
def train(folds):
    return 1 / folds


with DAG("decorator_under_the_task"):
    train(3)
