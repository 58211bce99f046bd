"""A helper of another module seeds everything, and a layer is made after that."""

import random

import torch
from airflow.sdk import DAG, task
from reproducible import seed_everything

seed_everything(7)
LAYER = torch.nn.Linear(1, 1)


@task.kinetic
def train():
    drawn = [random.random(), torch.rand(1).item()]
    return [drawn, LAYER.weight.item(), torch.backends.cudnn.deterministic]


with DAG("torch_seed_helper"):
    train()
