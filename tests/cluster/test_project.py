"""A user's own project, in a pod whose Python is not the worker's."""

import os
import sys
from pathlib import Path

from dev.runs import Run
from tests.cluster import cluster, images
from tests.cluster.conftest import serving
from tests.projects import publish, uv, write
from tests.testbed.index import LOGIN

MODEL = """
    import widget
    type Steps = int  # New in Python 3.12.
    def train(steps: Steps): return f"{steps} steps with widget {widget.VERSION}"
"""
SCRIPT = """
    import argparse, pathlib
    from acme.model import train
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int)
    pathlib.Path("out").mkdir()
    pathlib.Path("out/model.txt").write_text(train(parser.parse_args().steps))
"""
PROJECT = """
    [project]
    name = "acme"
    version = "1"
    requires-python = "==3.12.*"
    dependencies = ["widget"]
    [tool.uv]
    sources.widget.index = "own"
    index = [{name = "own", url = "URL/private", explicit = true}]
"""


def test_locked_project_runs_as_a_function_and_as_a_command(airflow, storage, tmp_path):
    assert sys.version_info[:2] != (3, 12)
    root, served = airflow.home.parent / "project", tmp_path / "served"
    publish(served / "private", "widget", "1.0")
    (tmp_path / "image").mkdir()
    image = images.other_python(tmp_path / "image")
    home = os.environ.get("KINETIC_TESTBED")
    script = cluster.ROOT / "tests" / "testbed" / "index.py"
    with serving("own-index", [script, "{host}", "{port}", served]) as url:
        files = {"src/acme/__init__.py": "", "src/acme/model.py": MODEL, "train.py": SCRIPT}
        files["pyproject.toml"] = PROJECT.replace("URL", url.replace("://", f"://{LOGIN}@"))
        write(root, files)
        uv(root, "lock", python=Path(home, "python3.12/bin/python3") if home else "3.12")
        publish(served / "private", "widget", "2.0")
        run = Run.trigger(airflow, "project", image=image, index=url)
        assert run.wait() == "success", run.error("function") + run.error("command")
    assert run.xcom("function") == "12 3 steps with widget 1.0"
    model = run.xcom("command").removeprefix("gs://jobs/") + "/model.txt"
    assert storage.bucket.read(model) == b"4 steps with widget 1.0"
    assert "s3cr3t" not in f"{run.log('function')} {run.log('command')}"
