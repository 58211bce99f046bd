"""A config uses a resolver that the file registered."""

from airflow.sdk import DAG, task
from omegaconf import OmegaConf


def multiply(a, b):
    return a * b


OmegaConf.register_new_resolver("multiply", multiply)
CONFIG = OmegaConf.create({"devices": 4, "batch": "${multiply:${devices},32}"})


@task.kinetic
def train():
    return CONFIG.batch


with DAG("omegaconf_resolver"):
    train()
