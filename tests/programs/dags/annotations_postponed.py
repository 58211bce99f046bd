"""String annotations are resolved in the job, and one is imported only for type checkers."""

from __future__ import annotations

import dataclasses
import typing

from airflow.sdk import DAG, task

if typing.TYPE_CHECKING:
    from airflow.sdk import Context


@dataclasses.dataclass
class Experiment:
    optimizer: Optimizer
    runs: typing.ClassVar[int] = 0


@dataclasses.dataclass
class Optimizer:
    rate: float


@task.kinetic
def train(experiment: Experiment, extra: Context | None = None):
    hints = typing.get_type_hints(Experiment)
    return [hints["optimizer"].__name__, dataclasses.asdict(experiment)]


with DAG("annotations_postponed"):
    train(Experiment(Optimizer(0.5)))
