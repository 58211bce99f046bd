"""Independent workers in pods, on MinIO."""

import json

import pytest

from airflow_provider_kinetic import Shards
from airflow_provider_kinetic.exceptions import KineticError
from dev.stack import wait_for

SHOUT = """
    import os, time
    import airflow_provider_kinetic as kinetic
    def main(documents):
        def shout(file, out):
            print("began", file.name)
            if (file.name, "0") == (os.getenv("HANGS_AT"), os.environ["_KINETIC_REPLACED"]):
                time.sleep(600)
            (out / "loud.txt").write_text(file.read_text().upper())
        documents.map(shout)
        return kinetic.output_dir()
"""


@pytest.fixture
def s3_jobs(jobs, s3_fields, minio, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_MINIO", json.dumps(minio.connection()))
    jobs.connection |= s3_fields
    yield jobs
    jobs.stop_all()


def start_on_corpus(jobs, **options):
    for number in range(6):
        jobs.write(f"corpus/{number}.txt", f"text {number}")
    jobs.write("corpus/private.md", "not for the store")
    return jobs.start(SHOUT, Shards("corpus", "*.txt"), **options)


def assert_whole(jobs, uri):
    outputs = jobs.client.stores.open(uri)
    expected = {f"{number}.txt/loud.txt": f"TEXT {number}".encode() for number in range(6)}
    assert {n: outputs.read(n) for n in outputs.list("") if n != "_index.jsonl"} == expected
    assert not [key for key in jobs.client.store.list("data") if key.endswith("private.md")]


def test_kubernetes_replaces_an_evicted_worker_within_the_attempt(s3_jobs, namespace):
    job = start_on_corpus(s3_jobs, env_vars={"HANGS_AT": "2.txt"})
    with s3_jobs.watching(job) as result:
        wait_for("the shard that hangs", lambda: "began 2.txt" in s3_jobs.lines, 240)
        namespace.evict(namespace.pod(job.files.job_id))
        assert_whole(s3_jobs, result())
    began = [line for line in s3_jobs.lines if "began" in line]
    assert began[:3] == [f"began {number}.txt" for number in range(3)]
    assert sorted(began[3:]) == [f"[worker 1] began {number}.txt" for number in range(2, 6)]
    assert job.files.latest_record().attempt == 1


def test_job_ends_though_some_workers_never_get_a_node(s3_jobs):
    # Each pod keeps the others off every node of its kind.
    apart = {"labelSelector": {"matchLabels": {"only": "one"}}, "topologyKey": "kubernetes.io/os"}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    pod = {"metadata": {"labels": {"only": "one"}}, "spec": {"affinity": affinity}}
    assert_whole(s3_jobs, s3_jobs.result(start_on_corpus(s3_jobs, workers=3, pod_override=pod)))
    assert len({line.partition("]")[0] for line in s3_jobs.lines if "began" in line}) == 1
    assert any(note.startswith("Some workers are waiting for a node") for note in s3_jobs.notes)


def test_worker_that_crashes_before_its_shards_fails_the_job_and_is_not_replaced(s3_jobs):
    source = """
        def main(items):
            weights = b"x" * 2**30
            items.map(lambda item, out: len(weights))
    """
    with pytest.raises(KineticError, match="raise memory="):
        s3_jobs.run(source, Shards([1]), memory="300Mi")
