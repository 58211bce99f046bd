"""A class is looked up in the module by a name that is an argument."""

import sys

from airflow.sdk import DAG, task


class Cosine:
    floor = 0.1


class Linear:
    floor = 0.0


@task.kinetic
def train(name):
    return getattr(sys.modules[__name__], name).floor


with DAG("class_chosen_by_name"):
    train("Cosine")
