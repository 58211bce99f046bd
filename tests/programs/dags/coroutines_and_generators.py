"""A context manager, a generator and coroutines are helpers."""

import asyncio
import contextlib

from airflow.sdk import DAG, task

EVENTS = []


@contextlib.contextmanager
def phase(name):
    EVENTS.append(f"start {name}")
    yield
    EVENTS.append(f"end {name}")


def batches(count):
    yield from range(count)


async def fetch(batch):
    await asyncio.sleep(0)
    return batch**2


async def fetch_all():
    return await asyncio.gather(*map(fetch, batches(3)))


@task.kinetic
def train():
    with phase("fetch"):
        return [asyncio.run(fetch_all()), EVENTS]


with DAG("coroutines_and_generators"):
    train()
