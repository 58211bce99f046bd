"""`torch.save` stores a whole module, whose class is in the file."""

import torch
from airflow.sdk import DAG, task

import airflow_provider_kinetic as kinetic


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.tensor([2.0, 3.0]))

    def forward(self, x):
        return x * self.scale


@task.kinetic
def fit():
    torch.save(Net(), path := kinetic.output_dir() / "net.pt")
    return path


@task.kinetic
def predict(path):
    return torch.load(path, weights_only=False)(torch.ones(2)).tolist()


with DAG("torch_whole_module"):
    predict(kinetic.Data(fit()))
