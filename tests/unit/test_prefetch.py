"""A job downloads its inputs while its packages are installed."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.exceptions import KineticError
from dev.stack import wait_for
from tests.jobs import build_wheel
from tests.testbed.bucket import Bucket, Handler

READS = "def main(path):\n    import widget\n    return widget.VERSION, open(path).read()"


@pytest.fixture
def bucket(jobs, tmp_path, monkeypatch):
    """A bucket, and an index that holds its wheel back until an input has been asked for."""
    asked = []

    class Inputs(Handler):
        def route(self):
            asked.extend([self.path] if "input" in self.path else [])
            return super().route()

        do_GET = route

    class Wheels(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path.endswith(".whl"):
                wait_for("a request for the input", lambda: asked)
            super().do_GET()

    wheels = partial(Wheels, directory=build_wheel(tmp_path / "wheels", "widget", "1.0").parent)
    with (
        Bucket(tmp_path / "bucket") as running,
        ThreadingHTTPServer(("127.0.0.1", 0), wheels) as index,
    ):
        running.RequestHandlerClass = Inputs
        for server in (running, index):
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{index.server_port}"
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        jobs.connection["env"] = {
            "STORAGE_EMULATOR_HOST": running.url,
            "UV_FIND_LINKS": url,
            "UV_DEFAULT_INDEX": f"{url}/empty",
        }
        yield running
        jobs.stop_all()
        for server in (running, index):
            server.shutdown()


def test_input_arrives_during_the_install_and_only_once(jobs, bucket):
    bucket.put("input", b"text")
    assert jobs.run(READS, Data("gs://jobs/input"), requirements=["widget"]) == ["1.0", "text"]
    assert bucket.requests["download"] == 1


def test_missing_input_is_still_reported(jobs, bucket):
    with pytest.raises(KineticError, match="gs://jobs/input"):
        jobs.run(READS, Data("gs://jobs/input"), requirements=["widget"])
