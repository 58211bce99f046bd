"""Sixty short jobs that write files, commit, and note in the bucket when they ran."""

import hashlib
import os
import shutil
import time
import uuid
from contextlib import suppress
from urllib.request import Request, urlopen

from airflow.sdk import DAG, task

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.operators import KineticOperator


def note_running(name, since):
    url = f"{os.environ['AWS_ENDPOINT_URL_S3']}/notes/{name}"
    with suppress(OSError):
        span = f"{since} {time.time()}".encode()
        urlopen(Request(url, span, method="PUT"), timeout=1).close()


def save_step(folder, host, step):
    """Each shard is made from the one before, so a stale or torn restore spoils all later ones."""
    shard = folder / f"shard-{host}"
    seed = shard.read_bytes() + (folder / f"checkpoint-{step - 1}" / str(host)).read_bytes()
    shard.write_bytes(hashlib.shake_128(seed).digest(200_000))
    (folder / f"checkpoint-{step}").mkdir(exist_ok=True)
    (folder / f"checkpoint-{step}" / str(host)).write_text(f"step {step}")
    shutil.rmtree(folder / f"checkpoint-{step - 1}")
    if host == 0:
        (folder / "model").write_text(str(step))


def train_in_a_group(number):
    host, folder = kinetic.host_index(), kinetic.output_dir()
    done = int((folder / "model").read_text()) if (folder / "model").exists() else 0
    name, since = f"soak/group-{number}-{host}/after-{done}-{uuid.uuid4().hex}", time.time()
    if not done:
        (folder / f"shard-{host}").write_text(f"{number} {host}")
        (folder / "checkpoint-0").mkdir()
        (folder / "checkpoint-0" / str(host)).write_text("step 0")
    for step in range(done + 1, 9):
        note_running(name, since)
        time.sleep(1 + host / 2)
        save_step(folder, host, step)
        if step < 8:  # So that the last files reach the outputs without a commit.
            kinetic.commit()
        # The first two groups wait to be evicted, so some resume however the faults are timed.
        while number < 2 and step == 2 and not done:
            note_running(name, since)
            note_running(f"waiting/{number}", since)
            time.sleep(0.5)
    note_running(name, since)
    return folder


with DAG("soak", max_active_tasks=5):
    # Deferred tasks count for this limit, and more pods than that would swamp two cores.
    @task.kinetic(kinetic_conn_id="on_minio", retries=10, retry_delay=0, max_active_tis_per_dag=10)
    def count(number):
        name, since = f"soak/{number}/{uuid.uuid4().hex}", time.time()
        steps = kinetic.output_dir() / "steps"
        steps.touch()
        for step in range(len(steps.read_text().split()), 5):
            note_running(name, since)
            time.sleep(1)
            steps.write_text(f"{steps.read_text()} {number + step}")
            kinetic.commit()
        note_running(name, since)
        return list(map(int, steps.read_text().split()))

    count.expand(number=list(range(40)))
    KineticOperator.partial(
        task_id="group",
        kinetic_conn_id="on_minio",
        python_callable=train_in_a_group,
        retries=10,
        retry_delay=0,
        max_active_tis_per_dag=5,
    ).expand_kwargs([{"op_args": [number], "hosts": 2 + number % 2} for number in range(20)])
