from dataclasses import dataclass

from airflow.sdk import Variable

DEFAULT_ARGS = {"retries": 2}
FACTOR = 3


@dataclass
class Split:
    rows: int


def scale(rows):
    return FACTOR * rows


def owner():
    return Variable.get("owner")
