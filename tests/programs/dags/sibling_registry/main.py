"""A sibling's decorator registers classes that the function asks for only by a string."""

from airflow.sdk import DAG, task
from zoo import build, register


@register("mlp")
class Perceptron:
    def __init__(self, width):
        self.parameters = width * width


@register("conv")
class Convolution:
    def __init__(self, width):
        self.parameters = 9 * width


@task.kinetic
def train():
    return [build(name, width=4).parameters for name in ("mlp", "conv")]


with DAG("sibling_registry"):
    train()
