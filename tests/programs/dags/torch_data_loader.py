"""A DataLoader's forked worker uses the file's dataset, and a module has its own backward pass."""

import torch
from airflow.sdk import DAG, task
from torch.utils.data import DataLoader, Dataset, get_worker_info


class Squares(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return float(index**2), get_worker_info().id


def collate(rows):
    return torch.tensor([value for value, _ in rows])


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))

    def forward(self, x):
        return Reverse.apply(self.weight * x).sum()


@torch.no_grad()
def update(net):
    net.weight -= 0.5 * net.weight.grad


@task.kinetic
def train(net):
    for batch in DataLoader(Squares(), batch_size=2, num_workers=1, collate_fn=collate):
        net(batch).backward()
    update(net)
    return net.weight.item()


with DAG("torch_data_loader"):
    train(Net())
