"""Two jobs with the same shards. Their workers note in a bucket what they do, and read orders."""

import hashlib
import os
import time
import uuid
from urllib.request import Request, urlopen

from airflow.sdk import DAG, task

import airflow_provider_kinetic as kinetic

# So that a node that is cut off keeps its pods, however slow the machine is.
PATIENT = {
    "key": "node.kubernetes.io/unreachable",
    "operator": "Exists",
    "effect": "NoExecute",
    "tolerationSeconds": 900,
}


def ask(method, name):
    """Write an empty note, or look for one. Return whether that worked."""
    url = f"{os.environ['AWS_ENDPOINT_URL_S3']}/batch-notes/{name}"
    try:
        urlopen(Request(url, method=method), timeout=1).close()
    except OSError:
        return False
    return True


def digest_all(job, documents):
    worker = uuid.uuid4().hex

    def digest(file, out):
        call = uuid.uuid4().hex
        ask("PUT", f"{job}/calls/{file.name}/{worker}/{call}")
        (out / "call").write_text(call)
        (out / "digest").write_bytes(hashlib.shake_128(file.read_bytes()).digest(50_000))
        time.sleep(0 if ask("GET", "hurry") else 3)
        (out / "by").mkdir()
        (out / "by" / call).touch()
        return call

    documents.map(digest)
    while not ask("PUT", f"{job}/through/{worker}"):
        time.sleep(1)
    while job == "waits" and not ask("GET", "end"):
        time.sleep(1)
    return kinetic.output_dir()


with DAG("soak_shards"):
    options = {"kinetic_conn_id": "on_minio", "workers": 4, "deferrable": True}
    options["pod_override"] = {"spec": {"tolerations": [PATIENT]}}
    documents = kinetic.Shards("s3://models/corpus/", "*.txt")
    task.kinetic(digest_all, task_id="waits", **options)("waits", documents)
    task.kinetic(digest_all, task_id="ends", cache=True, **options)("ends", documents)
