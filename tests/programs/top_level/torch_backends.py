"""PyTorch's flags are assigned, and its default type is set."""

import torch
from airflow.sdk import DAG, task

torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("medium")
torch.set_default_dtype(torch.float64)


@task.kinetic
def train():
    precision = torch.get_float32_matmul_precision()
    return [torch.backends.cudnn.benchmark, precision, str(torch.ones(1).dtype)]


with DAG("torch_backends"):
    train()
