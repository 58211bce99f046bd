"""pydantic keeps the locals of the function around a model, and here one is Airflow's."""

import pydantic
from airflow.sdk import dag, task


@dag
def program():
    from airflow.sdk import chain

    class Config(pydantic.BaseModel):
        layers: int = 3

    @task.kinetic
    def train():
        return Config(layers="4").model_dump()

    chain(train())


program()
