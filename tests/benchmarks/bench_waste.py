"""`make bench`: what a job does besides its function, while it holds an accelerator.

The jobs that move files are local ones, whose store is the stand-in bucket.
"""

import os
import statistics
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.core.payload.inputs import input_upload
from dev.stack import wait_for
from tests.jobs import Jobs, build_wheel
from tests.testbed.bucket import Bucket, Handler

pytestmark = pytest.mark.timeout(3600)

ROUNDS = 3
# How long each request for the wheel or the input takes. uv asks for the wheel twice.
DELAY = 10
LARGE_FILE = """
    import os
    import airflow_provider_kinetic as kinetic
    def main():
        with (model := kinetic.output_dir() / "model").open("wb") as file:
            for _ in range(1024):
                file.write(os.urandom(2**20))
        kinetic.commit()
        return model
"""
MANY_FILES = """
    import time
    import airflow_provider_kinetic as kinetic
    def main(count):
        for number in range(count):
            (kinetic.output_dir() / str(number)).write_text(str(number))
        kinetic.commit()
        return time.time()
"""
NOW = "import time\ndef main(*inputs): return time.time()"
UNTIL_EVICTED = """
    import os, time
    import airflow_provider_kinetic as kinetic
    def main():
        if os.environ["KINETIC_ATTEMPT"] != "1":
            return time.time()
        (kinetic.output_dir() / "step").write_text("1")
        kinetic.commit()
        print("committed")
        time.sleep(600)
"""


class SlowInputs(Handler):
    def download(self, name):
        time.sleep(DELAY if name == "slow" else 0)
        return super().download(name)


class SlowWheels(SimpleHTTPRequestHandler):
    def do_GET(self):
        time.sleep(DELAY if self.path.endswith(".whl") else 0)
        super().do_GET()

    def log_message(self, *_):
        pass


def serve(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    with Bucket(tmp_path / "bucket") as running:
        running.RequestHandlerClass = SlowInputs
        serve(running)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", running.url)
        yield running
        running.shutdown()


@pytest.fixture
def local(tmp_path, bucket):
    with Jobs(tmp_path, target="local", store="gs://jobs") as running:
        yield running


def test_file_that_is_committed_and_then_returned(local, bucket, record):
    model = local.run(LARGE_FILE)
    assert bucket.objects[model.removeprefix("gs://jobs/")].size == 2**30
    sent = sum(bucket.received) / 2**30
    record("A 1 GiB file, committed and returned", "", f"{sent:.3f} GiB", "1.05", sent <= 1.05)


def test_one_changed_file_of_two_thousand(local, bucket, record):
    (folder := local.folder / "corpus").mkdir()
    for number in range(2000):
        (folder / str(number)).write_bytes(os.urandom(2**18))
    input_upload.upload(folder, local.client.store, print)
    (folder / "7").write_bytes(os.urandom(2**18))
    bucket.received.clear()
    bucket.requests.clear()
    input_upload.upload(folder, local.client.store, print)
    uploads, sent = bucket.requests["upload"], sum(bucket.received) / 2**20
    ours = f"{uploads} uploads and {bucket.requests['rewrite']} copies: {sent:.1f} MiB of 500"
    record("One of 2,000 input files changes", "", ours, "it and a manifest", uploads == 2)


def test_installing_and_fetching_overlap(local, bucket, tmp_path, monkeypatch, record):
    def seconds_to_start(*inputs, is_installed):
        if not is_installed:
            monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache-{time.time()}"))
        began = time.time()
        return local.run(NOW, *inputs, requirements=["widget"]) - began

    wheels = build_wheel(tmp_path / "wheels", "widget", "1.0").parent
    bucket.put("slow", b"content")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SlowWheels, directory=wheels)) as index:
        serve(index)
        url = f"http://127.0.0.1:{index.server_port}"
        local.connection["env"] = {"UV_FIND_LINKS": url, "UV_DEFAULT_INDEX": f"{url}/none"}
        rounds = [
            (
                seconds_to_start(is_installed=False),
                seconds_to_start(Data("gs://jobs/slow"), is_installed=True),
                seconds_to_start(Data("gs://jobs/slow"), is_installed=False),
            )
            for _ in range(ROUNDS)
        ]
        index.shutdown()
    install, fetch, both = map(statistics.median, zip(*rounds, strict=True))
    ratio = both / max(install, fetch)
    ours = f"{both:.1f} s, {ratio:.2f} of the longer of {install:.1f} s and {fetch:.1f} s"
    record("A start with packages and inputs", "", ours, "1.2", ratio <= 1.2)


def test_result_does_not_wait_for_the_commits_to_be_deleted(local, record):
    waits, publishing = {}, {}
    for count in (200, 20_000):
        job = local.start(MANY_FILES, count)
        returned_at = local.result(job)
        result_at = time.time()
        ended_at = job.files.store.describe(job.files.result_key(1, 0)).created_at
        waits[count], publishing[count] = result_at - ended_at, ended_at - returned_at
    ours = (
        f"{waits[20_000]:.2f} s; {waits[200]:.2f} s with 200. Before its end, the job copies them "
        f"to its outputs in {publishing[20_000]:.1f} s and {publishing[200]:.1f} s"
    )
    measure = "A job's end to its result, 20,000 committed files"
    record(measure, "", ours, "no more than with 200", waits[20_000] <= waits[200])


def bare_pods_start(namespace, image, name):
    container = {"name": "main", "image": image, "command": ["python", "-c"]}
    container["args"] = ["import time; print(time.time())"]
    spec = {"containers": [container], "restartPolicy": "Never"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    began = time.time()
    namespace.kubectl("create", "-f", "-", body=pod)
    fields = f"metadata.name={name},status.phase=Succeeded"
    wait_for("the bare pod", lambda: namespace.get("pods", fields=fields))
    printed = float(namespace.kubectl("logs", name))
    namespace.kubectl("delete", "pod", name)
    return printed - began


def test_restart_after_an_eviction(tmp_path, monkeypatch, namespace, fields, image, record):
    monkeypatch.setenv("AIRFLOW_CONN_DIRECT", namespace.connection())
    bare, restarts = [], []
    with Jobs(tmp_path, **fields, namespace=namespace.name, kubernetes_conn_id="direct") as jobs:
        for number in range(1 + 5):
            bare.append(bare_pods_start(namespace, image, f"bare-{number}"))
            jobs.lines.clear()
            job = jobs.start(UNTIL_EVICTED)
            with jobs.watching(job) as result:
                wait_for("the commit", lambda: "committed" in jobs.lines)
                pod = namespace.pod(job.files.job_id)
                began = time.time()
                namespace.evict(pod)
                restarts.append(result() - began)
            namespace.await_empty()
            marks = {"runner done": job.files.activity(1).stages["over"]}
            marks |= {"recorded": job.files.record(2).submitted_at} | job.files.activity(2).stages
            print({str(name): round(at - began, 2) for name, at in marks.items()})
    peer, ours = statistics.median(bare[1:]), statistics.median(restarts[1:])
    figures = f"A bare pod starts in {peer:.1f} s", f"{ours:.1f} s, {ours / peer:.1f} times that"
    record("An eviction to the function running again", *figures, "2", ours <= 2 * peer)
