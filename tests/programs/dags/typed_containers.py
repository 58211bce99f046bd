"""A named tuple and a typed dict are matched and inspected."""

from typing import NamedTuple, NotRequired, TypedDict

from airflow.sdk import DAG, task


class Batch(NamedTuple):
    inputs: list[int]
    labels: list[int]
    weight: float = 1.0


class Scores(TypedDict):
    loss: float
    accuracy: NotRequired[float]


@task.kinetic
def train(batch):
    match Batch(*batch):
        case Batch(inputs=[first, *_], weight=weight):
            return [Scores(loss=first * weight), sorted(Scores.__optional_keys__)]


with DAG("typed_containers"):
    train(Batch([1, 2], [0, 1]))
