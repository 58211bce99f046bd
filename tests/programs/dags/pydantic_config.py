"""A pydantic model has validators, a tagged union and a computed field."""

from typing import Annotated, Literal

from airflow.sdk import DAG, task
from pydantic import BaseModel, Field, ValidationError, computed_field, field_validator


class Sgd(BaseModel):
    kind: Literal["sgd"]


class Adam(BaseModel):
    kind: Literal["adam"]
    beta: float = Field(0.9, lt=1)


class Config(BaseModel):
    name: str
    optimizer: Annotated[Sgd | Adam, Field(discriminator="kind")]

    @field_validator("name")
    @classmethod
    def stripped(cls, name):
        return name.strip()

    @computed_field
    def title(self) -> str:
        return self.name.title()


@task.kinetic
def train(config):
    try:
        Config(name="x", optimizer={"kind": "adam", "beta": 2})
    except ValidationError as error:
        return [config.model_dump(), error.errors()[0]["type"], type(config.optimizer) is Adam]


with DAG("pydantic_config"):
    train(Config(optimizer={"kind": "adam"}, name=" base "))
