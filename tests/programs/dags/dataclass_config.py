"""Nested, frozen and slotted dataclasses are replaced, hashed and listed."""

from dataclasses import InitVar, asdict, dataclass, field, fields, replace

from airflow.sdk import DAG, task


@dataclass(frozen=True, slots=True, order=True)
class Optimizer:
    rate: float = 0.001


@dataclass
class Experiment:
    name: str
    optimizer: Optimizer = field(default_factory=Optimizer)
    tags: list[str] = field(default_factory=list, metadata={"help": "labels"})
    suffix: InitVar[str] = "!"

    def __post_init__(self, suffix):
        self.name += suffix


@task.kinetic
def train(experiment):
    faster = replace(experiment, optimizer=Optimizer(0.1), suffix="?")
    return [
        asdict(faster),
        [dict(each.metadata) for each in fields(experiment)],
        len({experiment.optimizer, Optimizer()}),
        faster.optimizer > experiment.optimizer,
    ]


with DAG("dataclass_config"):
    train(Experiment("base", tags=["a"]))
