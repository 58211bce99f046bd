"""A spawned process finds a helper, its class and a global that the worker computed."""

import multiprocessing
from dataclasses import dataclass

from airflow.sdk import DAG, task

SCALE = sum(range(5))


@dataclass
class Shard:
    rows: int


def grow(shard):
    return Shard(shard.rows * SCALE)


@task.kinetic
def train():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return [shard.rows for shard in pool.map_async(grow, [Shard(1), Shard(2)]).get(30)]


with DAG("pool_spawn"):
    train()
