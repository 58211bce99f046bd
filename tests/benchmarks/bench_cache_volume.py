"""`make bench`: six jobs on one node with a cache volume, behind a link of 100 MB/s."""

import json

import pytest

from tests.cluster.one_node import one_node
from tests.jobs import Jobs

pytestmark = pytest.mark.timeout(900)

SIZES = {"input_bytes": 2**30, "wheel_bytes": 2**29, "rate": 100e6}


@pytest.fixture
def node(tmp_path, monkeypatch, namespace, fields, minio, s3_fields):
    monkeypatch.setenv("AIRFLOW_CONN_DIRECT", namespace.connection())
    monkeypatch.setenv("AIRFLOW_CONN_MINIO", json.dumps(minio.connection()))
    with (
        Jobs(tmp_path, **fields, namespace=namespace.name, kubernetes_conn_id="direct") as jobs,
        one_node(jobs, minio, s3_fields, namespace, **SIZES) as running,
    ):
        yield running


def test_six_jobs(node, namespace, record):
    node.jobs.run("def main(): pass")  # The node pulls the image.
    rounds = []
    for _ in range(6):
        namespace.await_empty()
        rounds.append((*node.run(), node.carried()))
    (first, _), *later = rounds
    seconds, carried = zip(*later, strict=True)
    share = sum(carried) / node.total
    text = f"{sum(carried) / 1e3:.0f} kB in all, {share:.3%} of one job's"
    record("Bytes that the later five download", "", text, "Under 1%", share < 0.01)
    share = max(seconds) / first
    text = f"{min(seconds):.1f} to {max(seconds):.1f} s, the first {first:.1f} s: {share:.2f}"
    record("Their time to the function", "", text, "0.25 of the first's", share <= 0.25)

    node.empty_volume()
    seconds, share = max(node.run(6)), node.carried() / node.total
    text = f"{share:.3f} times one job's, in {seconds:.1f} s"
    record("Bytes that six download if they start together", "", text, "Once", share < 1.01)
