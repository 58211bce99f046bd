"""`make soak`: two jobs of four workers under faults. The suite does not collect it.

A node is cut off until its workers' shards have been done again. When it comes back, the job
`waits` is still running, and the job `ends` has ended.
"""

import hashlib
import json
import os
import random
import signal
import time
from collections import Counter
from contextlib import contextmanager

import pytest

from dev.runs import Run
from dev.stack import wait_for
from tests.cluster import cluster
from tests.cluster.obedient import job_id_of
from tests.cluster.soak import notes_bucket

JOBS = ("waits", "ends")
SHARDS = 300


class Notes:
    def __init__(self, minio):
        self.bucket = notes_bucket(minio, "batch-notes")

    def calls(self, job):
        """Return the file, the worker and the id of each call that has begun."""
        return [tuple(key.split("/")[2:]) for key in self.bucket.list(f"{job}/calls")]

    def through(self, job):
        """Return the workers whose `map` has returned."""
        return {key.split("/")[2] for key in self.bucket.list(f"{job}/through")}


def await_workers(run, notes, count):
    """Wait until so many workers of each job, replaced ones too, have called the function."""

    def have_begun():
        for job in JOBS:
            assert run.task(job)["state"] not in ("success", "failed"), run.error(job)
        return all(len({worker for _, worker, _ in notes.calls(job)}) >= count for job in JOBS)

    wait_for(f"{count} workers of each job", have_begun, 180)


@contextmanager
def drained(namespace, job_ids, node, most=None):
    """Evict each job's pods from a node, and keep their replacements off it."""
    with namespace.cordoned(node):
        for job_id in job_ids:
            there = f"status.phase=Running,spec.nodeName={node}"
            for pod in namespace.get("pods", f"job-id={job_id}", there)[:most]:
                namespace.evict(pod)
        yield


@contextmanager
def cut_off(namespace, node):
    cluster.testbed("cut", node)
    try:
        yield
    finally:
        cluster.testbed("mend", node)
        namespace.kubectl("wait", "--for=condition=Ready", f"node/{node}", "--timeout=120s")


def assert_equals_plain_loop(outputs, corpus):
    """Return the calls that count. Each shard's files and value must come from one of them."""
    found = {key: outputs.read(key) for key in outputs.list("")}
    index = [json.loads(line) for line in found.pop("_index.jsonl").splitlines()]
    assert [(line["name"], line["error"]) for line in index] == [(n, None) for n in sorted(corpus)]
    expected = {}
    for line in index:
        name, call = line["name"], line["value"]
        digest = hashlib.shake_128(corpus[name]).digest(50_000)
        files = {f"by/{call}": b"", "call": call.encode(), "digest": digest}
        assert sorted(line["files"]) == list(files)
        expected |= {f"{name}/{file}": content for file, content in files.items()}
    assert found.keys() == expected.keys()
    assert [key for key in found if found[key] != expected[key]] == []
    return {line["value"] for line in index}


@pytest.mark.timeout(1200)
def test_shards(airflow, namespace, minio, on_minio):
    chance, notes = random.Random(os.environ.get("SOAK_SEED", "1")), Notes(minio)
    corpus = {f"{n % 7}/{n}.txt": chance.randbytes(1000) for n in range(SHARDS)}
    source = minio.stores().open("s3://models/corpus")
    for name, content in corpus.items():
        source.write(name, content)
    first, second = chance.sample(namespace.nodes(), 2)

    began = time.monotonic()
    with namespace.cordoned(second):
        run = Run.trigger(airflow, "soak_shards")
        job_ids = [job_id_of(run, job) for job in JOBS]
        await_workers(run, notes, 4)
    wait_for("both to defer", lambda: {run.task(job)["state"] for job in JOBS} == {"deferred"})
    with drained(namespace, job_ids, first):
        await_workers(run, notes, 8)

    airflow.stop("triggerer", signal.SIGKILL)
    with drained(namespace, job_ids, second):
        await_workers(run, notes, 12)
    airflow.start("triggerer")

    with minio.frozen():
        time.sleep(chance.uniform(35, 45))  # Longer than a lease.

    with drained(namespace, job_ids, first, most=2):
        await_workers(run, notes, 14)
    with cut_off(namespace, second):
        # A worker leaves if it runs out of shards before it has missed the others' heartbeats.
        time.sleep(15)
        notes.bucket.write("hurry", b"")
        wait_for("the shards to be done again", lambda: len(notes.through("waits")) == 2, 240)
        wait_for("the other job to end", lambda: run.task("ends")["state"] == "success")
    wait_for("the workers that were cut off", lambda: len(notes.through("waits")) == 4)
    notes.bucket.write("end", b"")
    assert run.wait() == "success", run.error("waits")
    namespace.await_empty()

    print(f"{time.monotonic() - began:.0f} s")
    for job in JOBS:
        counted = assert_equals_plain_loop(minio.stores().open(run.xcom(job)), corpus)
        calls, through = notes.calls(job), notes.through(job)
        repeated = sum(count > 1 for count in Counter(file for file, _, _ in calls).values())
        overtaken = sum(worker in through and call not in counted for _, worker, call in calls)
        print(
            f"{job}: {repeated} shards ran more than once; {overtaken} calls were dropped by a "
            "worker that went on"
        )
        assert run.task(job)["try_number"] == 1
        assert repeated >= 2
        assert overtaken >= 2 or job == "ends"
