"""A helper's decorator keeps a lock, which cannot be pickled."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

from airflow.sdk import DAG, task


def synchronized(function):
    lock = threading.Lock()

    @functools.wraps(function)
    def wrapper(*args):
        with lock:
            return function(*args)

    return wrapper


@synchronized
def load(shard):
    return shard * 10


@task.kinetic
def train():
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(load, range(4)))


with DAG("decorator_holds_a_lock"):
    train()
