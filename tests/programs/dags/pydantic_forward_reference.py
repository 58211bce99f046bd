"""A pydantic model names a later one in a string, and is completed on first use."""

from airflow.sdk import DAG, task
from pydantic import BaseModel


class Network(BaseModel):
    blocks: list["Block"]


class Block(BaseModel):
    units: int
    children: list["Block"] = []


@task.kinetic
def train():
    network = Network.model_validate({"blocks": [{"units": "4", "children": [{"units": 2}]}]})
    return network.model_dump()


with DAG("pydantic_forward_reference"):
    train()
