"""A generic pydantic model and one with a private attribute go in and come back."""

from typing import Generic, TypeVar

from pydantic import BaseModel, PrivateAttr

import airflow_provider_kinetic as kinetic

T = TypeVar("T")


class Config(BaseModel, frozen=True):
    epochs: int
    _seed: int = PrivateAttr(default=7)


class Outcome(BaseModel, Generic[T]):
    best: T


@kinetic.run()
def train(config):
    return Outcome[Config](best={"epochs": config.epochs + config._seed})


if __name__ == "__main__":
    outcome = train(Config(epochs=1))
    result = outcome, outcome.best == Config(epochs=8)
