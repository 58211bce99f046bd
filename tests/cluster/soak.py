"""`make soak`: sixty tasks under random faults. The suite does not collect it."""

import hashlib
import itertools
import json
import os
import random
import re
import signal
import time
from collections import Counter, defaultdict
from contextlib import suppress

import pytest

from dev.runs import Run
from dev.stack import wait_for
from tests.cluster import cluster


def tasks_of(run):
    return run.tasks("count") + run.tasks("group")


def expected_files(number):
    """Return what a group of dags/soak.py leaves when nothing interrupts it."""
    files = {"model": b"8"}
    for host in range(2 + number % 2):
        shard = f"{number} {host}".encode()
        for step in range(8):
            shard = hashlib.shake_128(shard + f"step {step}".encode()).digest(200_000)
        files |= {f"shard-{host}": shard, f"checkpoint-8/{host}": b"step 8"}
    return files


def noted_spans(notes):
    """Return when each host's function has run, as a start and an end for each of its calls."""
    spans = defaultdict(list)
    for key in notes.list("soak"):
        spans[key.split("/")[1]].append(tuple(map(float, notes.read(key).split())))
    return spans


def resumed_groups(notes):
    """Return the numbers of the groups whose function has been called with a step already done."""
    calls = (re.match(r"soak/group-(\d+)-\d/after-[1-9]", key) for key in notes.list("soak"))
    return {int(call[1]) for call in calls if call}


class Faults:
    def __init__(self, run, namespace, minio, notes, seed):
        self.run, self.namespace, self.minio, self.notes = run, namespace, minio, notes
        self.random = random.Random(seed)

    def groups_that_wait(self):
        for key in self.notes.list("waiting"):
            _, last_seen = map(float, self.notes.read(key).split())
            if time.time() - last_seen < 3:
                yield int(key.split("/")[1])

    def groups_in_mid_run(self):
        spans = noted_spans(self.notes)
        for number in range(20):
            calls = spans[f"group-{number}-0"]
            if len(calls) != 1:
                continue
            start, end = calls[0]
            # A step takes 1.5 s or more, so the group has committed and is far from its end.
            if end - start > 3 and time.time() - start < 8:
                yield number

    def evict_from_group(self):
        """Evict a host of a group that has committed. Return whether one was running."""

        def in_mid_run():
            for number in itertools.chain(self.groups_in_mid_run(), self.groups_that_wait()):
                labels = f"job-id={self.run.pointer('group', number)['job_id']}"
                return self.namespace.get("pods", labels, "status.phase=Running")
            return []

        try:
            pods = wait_for("a group in mid-run", in_mid_run, 10)
        except TimeoutError:
            return False
        # Not with self.random, or timing would change the faults that the seed chooses.
        self.namespace.evict(min(pods, key=lambda pod: pod["metadata"]["uid"]))
        return True

    def drain(self):
        self.namespace.drain(self.random.choice(self.namespace.nodes()))

    def cut_node(self):
        node = self.random.choice(self.namespace.nodes())
        cluster.testbed("cut", node)
        # From a blip that nobody notices to past the point where the node is given up.
        time.sleep(self.random.choice([20, 160]))
        cluster.testbed("mend", node)
        self.namespace.kubectl("wait", "--for=condition=Ready", f"node/{node}", "--timeout=120s")

    def kill_triggerer(self):
        self.run.stack.stop("triggerer", signal.SIGKILL)
        self.run.stack.start("triggerer")

    def kill_worker(self):
        def worker():
            return next((t["pid"] for t in tasks_of(self.run) if t["state"] == "running"), 0)

        with suppress(TimeoutError, ProcessLookupError):
            os.kill(wait_for("a running task", worker, 30), signal.SIGKILL)

    def stop_api_server(self):
        cluster.testbed("stop", "apiserver")
        time.sleep(self.random.uniform(5, 40))
        cluster.testbed("start-apiserver")

    def stop_store(self):
        with self.minio.frozen():
            time.sleep(self.random.uniform(5, 40))

    def inject(self):
        """Yield each fault's name once it has passed. Every kind comes before any comes again."""
        kinds = [self.drain, self.cut_node, self.kill_triggerer, self.kill_worker]
        kinds += [self.stop_api_server, self.stop_store]
        while True:
            for fault in self.random.sample(kinds, len(kinds)):
                # The functions are so short that a fault at a random moment seldom interrupts one.
                if self.evict_from_group():
                    yield "evict_from_group"
                time.sleep(self.random.uniform(5, 20))
                if self.run.final_state():
                    return
                fault()
                yield fault.__name__


def notes_bucket(minio, name="notes"):
    """Make a bucket that jobs write and read with plain requests, as to note when they ran."""
    anyone = {"Effect": "Allow", "Principal": "*", "Action": ["s3:PutObject", "s3:GetObject"]}
    policy = {
        "Version": "2012-10-17",
        "Statement": [anyone | {"Resource": f"arn:aws:s3:::{name}/*"}],
    }
    minio.boto().create_bucket(Bucket=name)
    minio.boto().put_bucket_policy(Bucket=name, Policy=json.dumps(policy))
    return minio.stores().open(f"s3://{name}")


@pytest.mark.timeout(7200)
def test_soak(airflow, namespace, minio, on_minio):
    notes = notes_bucket(minio)
    began, run = time.monotonic(), Run.trigger(airflow, "soak")
    injected = Counter()
    for fault in Faults(run, namespace, minio, notes, os.environ.get("SOAK_SEED", "1")).inject():
        injected[fault] += 1
        print(fault, dict(Counter(task["state"] for task in tasks_of(run))), flush=True)

    spans = noted_spans(notes)
    tasks = tasks_of(run)
    resumed = resumed_groups(notes)
    print(
        f"{time.monotonic() - began:.0f} s; faults: {dict(injected)}; "
        f"Airflow retries: {sum(task['try_number'] - 1 for task in tasks)}; "
        f"restarts of a host's function: {sum(map(len, spans.values())) - len(spans)}; "
        f"groups that resumed from a commit: {len(resumed)}"
    )
    assert Counter(task["state"] for task in tasks) == {"success": 60}
    assert {0, 1} <= resumed
    assert [run.xcom("count", map_index=n) for n in range(40)] == [
        list(range(n, n + 5)) for n in range(40)
    ]
    for number in range(20):
        outputs = minio.stores().open(run.xcom("group", map_index=number))
        assert {key: outputs.read(key) for key in outputs.list("")} == expected_files(number)
    assert len(spans) == 40 + 10 * 2 + 10 * 3
    for number, runs in spans.items():
        for (_, end), (start, _) in itertools.pairwise(sorted(runs)):
            assert end < start, f"Job {number} ran twice at once."
    namespace.await_empty()
