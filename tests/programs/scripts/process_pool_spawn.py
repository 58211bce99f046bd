"""A spawned pool has an initializer, and its exception is the script's class."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import airflow_provider_kinetic as kinetic


class Empty(Exception):
    pass


def start(size):
    global SIZE
    SIZE = size


def rows(shard):
    if not shard:
        raise Empty
    return shard * SIZE


@kinetic.run()
def train():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start, [8]) as pool:
        return pool.submit(rows, 2).result(), isinstance(pool.submit(rows, 0).exception(), Empty)


if __name__ == "__main__":
    result = train()
