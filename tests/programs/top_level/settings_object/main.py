"""A method changes an object in a module that the function reaches only through another."""

import loop
import options
from airflow.sdk import DAG, task

options.current.choose(rate=0.5)


@task.kinetic
def train():
    return loop.rate()


with DAG("settings_object"):
    train()
