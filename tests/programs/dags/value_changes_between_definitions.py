"""Definitions capture a global that has another value by the end of the file."""

from airflow.sdk import DAG, task

WIDTH = 16


class Small:
    width = WIDTH


def small_shape(width=WIDTH):
    return [width, WIDTH]


WIDTH = 512


class Large:
    width = WIDTH


@task.kinetic
def train():
    return [Small.width, Large.width, small_shape()]


with DAG("value_changes_between_definitions"):
    train()
