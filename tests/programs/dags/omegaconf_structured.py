"""A structured config checks types against the file's dataclasses and enum."""

import enum
from dataclasses import dataclass, field

from airflow.sdk import DAG, task
from omegaconf import OmegaConf, ValidationError


class Activation(enum.Enum):
    RELU = 1
    GELU = 2


@dataclass
class Model:
    width: int = 8
    activation: Activation = Activation.RELU


@dataclass
class Config:
    model: Model = field(default_factory=Model)
    name: str = "width-${model.width}"


@task.kinetic
def train(config):
    config = OmegaConf.merge(config, OmegaConf.from_dotlist(["model.activation=GELU"]))
    try:
        config.model.width = "wide"
    except ValidationError:
        made = OmegaConf.to_object(config)
        return [made.name, made.model.activation is Activation.GELU, isinstance(made, Config)]


with DAG("omegaconf_structured"):
    train(OmegaConf.structured(Config))
