"""`make bench`: shards of one second and a model that takes ten to load, in pods on MinIO."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from airflow_provider_kinetic import Data, Shards
from tests.jobs import Jobs

pytestmark = pytest.mark.timeout(1200)

WORKERS = 4
# Seconds between the starts of mapped jobs, so that they sleep side by side but start alone.
GAP = 1.0
MAPPED = """
    import shutil, time
    import airflow_provider_kinetic as kinetic
    def main(file):
        time.sleep(10)
        time.sleep(1)
        shutil.copy(file, kinetic.output_dir() / "vectors")
"""
SHARDED = """
    import shutil, socket, time
    import airflow_provider_kinetic as kinetic
    def main(documents):
        time.sleep(10)
        loaded_at = time.time()

        def embed(file, out):
            began = time.time()
            print("Called for", file.name)
            time.sleep(1)
            shutil.copy(file, out / "vectors")
            return socket.gethostname(), loaded_at, time.time() - began

        documents.map(embed)
        return kinetic.output_dir()
"""


@pytest.fixture
def jobs(tmp_path, monkeypatch, namespace, fields, minio, s3_fields):
    monkeypatch.setenv("AIRFLOW_CONN_DIRECT", namespace.connection())
    monkeypatch.setenv("AIRFLOW_CONN_MINIO", json.dumps(minio.connection()))
    place = {"namespace": namespace.name, "kubernetes_conn_id": "direct"}
    with Jobs(tmp_path, **fields | s3_fields, **place) as running:
        running.run("def main(): pass", hosts=2)  # The nodes pull the image.
        namespace.await_empty()
        yield running


@contextmanager
def pod_times(namespace):
    """Yield a dict that gets, for each pod's host name, when it got a node and when it ended."""
    times, started, is_over = {}, {}, threading.Event()

    def follow():
        while not is_over.wait(0.2):
            pods = namespace.get("pods", fields="status.phase!=Succeeded,spec.nodeName!=")
            for name in (pod["spec"].get("hostname", pod["metadata"]["name"]) for pod in pods):
                times[name] = started.setdefault(name, time.time()), time.time()

    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(follow)
        try:
            yield times
            namespace.await_empty()
        finally:
            is_over.set()
    following.result()


def fill(minio, folder, numbers):
    bucket = minio.stores().open(f"s3://models/{folder}")
    for number in numbers:
        bucket.write(f"{number:03}.txt", f"{folder} {number:03} ".encode() * 10_000)
    return f"s3://models/{folder}/"


def seconds(times):
    return sum(end - start for start, end in times.values())


def run_shards(jobs, namespace, minio, uri):
    """Return the pods' times, the index, and the shards for which the function was called."""
    jobs.lines.clear()
    with pod_times(namespace) as times:
        outputs = jobs.run(SHARDED, Shards(uri), workers=WORKERS, cache=True)
    index = [json.loads(line) for line in minio.read(f"{outputs}/_index.jsonl").splitlines()]
    source, made = map(minio.stores().open, (uri, outputs))
    assert all(made.read(f"{name}/vectors") == source.read(name) for name in source.list(""))
    called = [line.rpartition(" ")[2] for line in jobs.lines if "Called for" in line]
    return times, index, sorted(called)


def least_share(times, index):
    """Return the least share in the function of a worker's time from the load to its pod's end."""
    shares = dict.fromkeys(times, 0)
    for pod, loaded_at, took in (line["value"] for line in index):
        shares[pod] += took / (times[pod][1] - loaded_at)
    return min(shares.values())


def test_share_in_the_function_and_a_rerun(jobs, namespace, minio, record):
    times, index, called = run_shards(jobs, namespace, minio, fill(minio, "weekly", range(400)))
    assert len(called) == len(index) == 400
    share = least_share(times, index)
    record("A worker's time in the function, 400 shards", "", f"{share:.1%}", "95%", share >= 0.95)

    new = range(400, 404)
    times, index, called = run_shards(jobs, namespace, minio, fill(minio, "weekly", new))
    assert len(index) == 404
    text = f"{len(called)}, in {seconds(times):.0f} s of pod time"
    is_reached = called == [f"{number}.txt" for number in new]
    record("Calls in a rerun with 4 new shards", "", text, "Only those", is_reached)


def test_pod_time_beside_a_job_for_each_shard(jobs, namespace, minio, record):
    uri = fill(minio, "once", range(100))
    times, index, _ = run_shards(jobs, namespace, minio, uri)
    function, results = jobs.load(MAPPED), []
    with pod_times(namespace) as mapped, ThreadPoolExecutor(30) as pool:
        for number in range(100):
            job = jobs.start(function, Data(f"{uri}{number:03}.txt"))
            results.append(pool.submit(jobs.result, job))
            time.sleep(GAP)
    assert [result.result() for result in results] == [None] * len(mapped)
    ours, theirs = seconds(times), seconds(mapped)
    text = (
        f"{ours:.0f} s, {ours / theirs:.2f} of it; {least_share(times, index):.1%} in the function"
    )
    record("Pod time of 100 shards", f"{theirs:.0f} s", text, "0.20", ours / theirs <= 0.2)
