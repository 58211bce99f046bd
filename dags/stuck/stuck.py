"""A job whose data loader hangs on the first try, and a timeout that gets it going again."""

import os
import queue
import threading
from datetime import timedelta

from airflow.sdk import dag, task

import airflow_provider_kinetic as kinetic


def load(batches: queue.Queue[int], first: int) -> None:
    for step in range(first, 100):
        if step == 60 and os.environ["KINETIC_ATTEMPT"] == "1":
            threading.Event().wait()  # Stands for a read that never returns.
        batches.put(step)


@task.kinetic(stall_timeout=timedelta(seconds=10), retries=1, retry_delay=timedelta(0))
def train() -> int:
    saved = kinetic.output_dir() / "step.txt"
    first = int(saved.read_text()) if saved.exists() else 0
    batches: queue.Queue[int] = queue.Queue(maxsize=4)
    threading.Thread(target=load, args=[batches, first], daemon=True).start()
    for step in range(first + 1, 101):
        batch = batches.get()
        kinetic.log_metrics(step, loss=1 / (batch + 1))
        if step % 25 == 0:
            saved.write_text(str(step))
            kinetic.commit()
    return first


@dag(schedule=None)
def stuck() -> None:
    train()


stuck()
