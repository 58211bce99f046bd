"""A class keeps a lock and thread-local state in its body."""

import threading

from airflow.sdk import DAG, task


class Counter:
    lock = threading.Lock()
    local = threading.local()
    total = 0

    @classmethod
    def add(cls, count):
        with cls.lock:
            cls.local.last = count
            cls.total += count


@task.kinetic
def train():
    Counter.add(2)
    Counter.add(3)
    return [Counter.total, Counter.local.last]


with DAG("class_holds_a_lock"):
    train()
