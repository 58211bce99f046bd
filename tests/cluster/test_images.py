"""Requirements reach a pod: installed at its start, or built into an image."""

import mmap
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from airflow_provider_kinetic.exceptions import EnvironmentSetupError
from dev.runs import Run
from dev.stack import wait_for
from tests.cluster import images
from tests.testbed.cloud_build import REPOSITORY
from tests.testbed.index import LOGIN

WIDGET = """
    import subprocess
    from importlib.metadata import distribution
    def main():
        import widget
        assert subprocess.check_output(["widget"], text=True).strip() == widget.VERSION
        return widget.VERSION, distribution("widget").read_text("INSTALLER").strip()
"""


@pytest.fixture
def private(index):
    return index.replace("://", f"://{LOGIN}@") + "/private/"


@pytest.fixture
def bundling(jobs, tmp_path, monkeypatch):
    registry = os.environ["KINETIC_TEST_REGISTRY"]
    (settings := tmp_path / "registries.conf").write_text(
        f'[[registry]]\nlocation = "{registry}"\ninsecure = true'
    )
    monkeypatch.setenv("CONTAINERS_REGISTRIES_CONF", str(settings))
    jobs.connection["image_repository"] = f"{registry}/{uuid4().hex}"
    return jobs


def test_bare_python_image_installs_its_requirements_with_uv(jobs, private):
    jobs.connection["base_image"] = images.BASE
    jobs.write("requirements.txt", f"--find-links {private}\nwidget")
    assert jobs.run(WIDGET) == ["1.0", "uv"]
    assert "Installing google-cloud-storage, which the image lacks" in jobs.lines
    assert "s3cr3t" not in str(jobs.lines)


def test_image_that_meets_the_requirements_asks_no_index(jobs):
    jobs.connection["env"] = jobs.connection["env"] | {"PIP_FIND_LINKS": "http://127.0.0.1:9"}
    jobs.write("requirements.txt", "keras>=3\nscikit-learn\ngoogle-auth[requests]")
    assert jobs.run("def main(): return 1") == 1
    (line,) = jobs.lines
    print("Seconds:", line)
    assert re.fullmatch(r"The image meets the requirements \(checked in [\d.]+ s\)", line)


def test_image_of_ones_own_gets_only_explicit_requirements(jobs, image):
    jobs.write("requirements.txt", "absent-package")
    assert jobs.run("def main(): return 1", container_image=image) == 1
    with pytest.raises(EnvironmentSetupError, match="absent-package") as raised:
        jobs.run("def main(): return 1")
    assert not raised.value.retryable


def test_bundled_image_is_built_once_and_holds_no_credentials(bundling, private, tmp_path):
    jobs = bundling
    jobs.connection["base_image"] = images.BASE
    direct = f"gadget @ {private}direct/gadget-1.0-py3-none-any.whl"
    jobs.write("requirements.txt", f"--find-links {private}\nwidget\n{direct}")
    function = jobs.load(WIDGET)
    with ThreadPoolExecutor(3) as pool:
        started = list(pool.map(lambda _: jobs.start(function), range(3)))
    assert [jobs.result(job) for job in started] == [["1.0", "uv"]] * 3
    assert jobs.run(function) == ["1.0", "uv"]
    (image,) = [note.split()[3] for note in jobs.notes if note.startswith("Building")]
    assert " + widget==1.0" in jobs.notes
    assert (jobs.lines, "s3cr3t" in str(jobs.notes)) == ([], False)

    images.buildah("pull", "--quiet", "--policy=always", image)
    images.buildah("push", "--quiet", image, f"docker-archive:{tmp_path}/image.tar")
    images.buildah("rmi", image)
    # The archive's layers are not compressed.
    with (tmp_path / "image.tar").open("r+b") as file, mmap.mmap(file.fileno(), 0) as layers:
        assert layers.find(b"/private/direct/gadget-1.0") > 0
        assert layers.find(b"s3cr3t") < 0


def test_build_on_an_image_without_root_names_the_requirement_that_fails(bundling):
    with pytest.raises(
        EnvironmentSetupError, match=r"absent-package.*; correct the task's"
    ) as raised:
        bundling.start("def main(): pass", requirements=["absent-package"])
    assert not raised.value.retryable


@pytest.mark.full_size
def test_image_whose_user_cannot_write_to_its_python(bundling, private, tmp_path):
    (dockerfile := tmp_path / "Dockerfile").write_text(f"FROM {images.BASE}\nUSER 1234\n")
    bundling.connection["base_image"] = images.build("unprivileged", dockerfile, bundling.bundle)
    listed = [f"--find-links {private}", "widget"]
    modes = ("bundled", "prebuilt")
    started = [bundling.start(WIDGET, requirements=listed, container_image=mode) for mode in modes]
    assert [bundling.result(job) for job in started] == [["1.0", "uv"]] * 2


def test_job_is_removed_when_its_cloud_build_fails(gke_jobs, cloud_build):
    gke_jobs.connection["image_repository"] = REPOSITORY
    with pytest.raises(EnvironmentSetupError, match="absent-package") as raised:
        gke_jobs.run("def main(): pass", requirements=["absent-package"])
    assert not raised.value.retryable


@pytest.mark.full_size
def test_cloud_build_holds_no_worker_and_no_node(
    airflow, namespace, cloud_build, private, monkeypatch
):
    may_build, before = threading.Event(), len(cloud_build.builds)

    def slow_build(*arguments):
        yield "fetching the source\n"
        may_build.wait(120)
        yield from images.run_cloud_build(*arguments)

    def all_follow_the_build():
        logs = (run.job_lines("version", map_index=index) for index in range(3))
        return all("fetching the source" in log for log in logs)

    monkeypatch.setattr(cloud_build, "carry_out", slow_build)
    airflow.request("POST", "/variables", {"key": "links", "value": private})
    run = Run.trigger(airflow, "bundled")
    wait_for("the build's log", all_follow_the_build)
    assert [task["state"] for task in run.tasks("version")] == ["deferred"] * 3
    assert (len(namespace.get("jobs")), namespace.get("pods")) == (3, [])
    may_build.set()
    assert run.wait() == "success", run.error("version", map_index=0)
    assert run.xcom("version", map_index=2) == "1.0"
    assert run.job_lines("version", map_index=0).count(" + widget==1.0") == 1
    assert "s3cr3t" not in str(run.log("version", map_index=0))
    assert len(cloud_build.builds) == before + 1
