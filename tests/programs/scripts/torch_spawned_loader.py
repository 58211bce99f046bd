"""A DataLoader's spawned worker finds the script's dataset, and a module comes back trained."""

import torch
from torch.utils.data import DataLoader, IterableDataset

import airflow_provider_kinetic as kinetic


class Stream(IterableDataset):
    def __iter__(self):
        return iter([1.0, 2.0, 3.0])


class Mean(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))


@kinetic.run()
def train(model):
    for batch in DataLoader(Stream(), num_workers=1, multiprocessing_context="spawn"):
        model.total += batch.sum()
    return model


if __name__ == "__main__":
    model = train(Mean())
    result = model.total.item(), type(model) is Mean
