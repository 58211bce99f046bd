"""A helper is wrapped in one of wrapt's proxies."""

import wrapt
from airflow.sdk import DAG, task


@wrapt.decorator
def doubled(wrapped, instance, args, kwargs):
    return 2 * wrapped(*args, **kwargs)


@doubled
def batch_size(devices):
    return 16 * devices


@task.kinetic
def train():
    return [batch_size(4), batch_size.__name__]


with DAG("wrapt_decorator"):
    train()
