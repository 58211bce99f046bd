"""A name is a function or an import first, and later something made from that."""

import functools
from math import pi

from airflow.sdk import DAG, task


def decay(step, rate):
    return rate**step


class Vocabulary:
    size = 30


decay = functools.partial(decay, rate=0.5)
Vocabulary = Vocabulary()
pi = round(pi, 1)


@task.kinetic
def train():
    return [decay(3), Vocabulary.size, isinstance(Vocabulary, type), pi]


with DAG("name_rebound_to_a_value"):
    train()
