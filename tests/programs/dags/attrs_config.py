"""An attrs class keeps its converters and validators."""

import attrs
from airflow.sdk import DAG, task


@attrs.frozen
class Config:
    width: int = attrs.field(converter=int)
    heads: int = attrs.field()

    @heads.default
    def _quarter(self):
        return self.width // 4

    @heads.validator
    def _divides(self, attribute, value):
        if self.width % value:
            raise ValueError(f"{attribute.name} must divide {self.width}")


@task.kinetic
def train(config):
    try:
        attrs.evolve(config, heads=3)
    except ValueError as error:
        return [str(error), attrs.asdict(attrs.evolve(config, width="16"))]


with DAG("attrs_config"):
    train(Config("8"))
