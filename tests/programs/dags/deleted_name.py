"""A definition used names that the file then deleted."""

import string

from airflow.sdk import DAG, task


def tagged(cls):
    cls.tag = cls.__name__.lower()
    return cls


@tagged
class Alphabet:
    letters = string.ascii_lowercase[:4]


del tagged, string


@task.kinetic
def train():
    return [Alphabet.tag, Alphabet.letters]


with DAG("deleted_name"):
    train()
