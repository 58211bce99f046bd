"""Pods keep the packages and the image of their job's first start."""

import asyncio
import hashlib

import pytest

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.exceptions import EnvironmentSetupError, RemoteError
from airflow_provider_kinetic.runtime.contract.pins import ImagePin, PackagePins
from airflow_provider_kinetic.standalone.api import JobHandle
from dev.stack import wait_for
from tests.cluster import cluster, images
from tests.cluster.conftest import serving
from tests.cluster.tags import Tag
from tests.contracts.backends import await_commit, next_try
from tests.jobs import build_wheel, new_identity
from tests.releases import FAILS_ONCE, PREEMPTED_ONCE, release
from tests.retention import connect

ALWAYS_PULL = {"containers": [{"imagePullPolicy": "Always"}]}
WITH_RELEASE = ("return versions()", 'return os.environ["RELEASE"], versions()')
FIRST = {"model": "1.0", "layers": "1.0"}
EACH_HOST = """
    import importlib.util, os, time
    import airflow_provider_kinetic as kinetic
    def main(waits):
        if waits and os.environ["KINETIC_ATTEMPT"] == "1":
            time.sleep(600)
        names = filter(importlib.util.find_spec, ["model", "layers", "extra"])
        versions = [importlib.import_module(name).VERSION for name in names]
        print("has", os.environ.get("RELEASE"), *versions)
"""


@pytest.fixture
def tag(jobs, image):
    tag = Tag(image)
    jobs.connection |= {"base_image": tag.image, "pod_override": {"spec": ALWAYS_PULL}}
    return tag


@pytest.fixture
def served(tmp_path):
    """The URL of the folder `index`, which has the first releases."""
    release(tmp_path / "index", "1.0")
    (tmp_path / "index" / "extra").mkdir()
    script = cluster.ROOT / "tests" / "testbed" / "index.py"
    with serving("releases", [script, "{host}", "{port}", tmp_path / "index"]) as url:
        yield url


def model_from(url):
    return [*(f"--find-links {url}/{name}/" for name in ("model", "layers", "extra")), "model"]


def late_second_host(image, url):
    """Return an override with which host 1 starts only once there is a file at a URL."""
    script = (
        "import os, time, urllib.request\n"
        "while os.environ['JOB_COMPLETION_INDEX'] == '1':\n"
        f"  try: urllib.request.urlopen('{url}'); break\n"
        "  except OSError: time.sleep(0.2)"
    )
    gate = {"name": "gate", "image": image, "command": ["python3", "-c", script]}
    return {"spec": {"initContainers": [gate]}}


def pip_only_image(folder):
    (settings := folder / "settings").mkdir()
    (settings / "pip.conf").write_text("[global]\ntimeout = 30\n")
    return images.with_folder("pip-only", images.BASE, settings, "/etc", folder)


def what_hosts_had(jobs):
    return [line.partition("has ")[2] for line in jobs.lines if "has " in line[:16]]


def test_restart_keeps_the_image_and_packages_though_both_have_moved_on(
    jobs, namespace, tag, served, tmp_path
):
    digest = tag.move("first")
    job = jobs.start(PREEMPTED_ONCE.replace(*WITH_RELEASE), requirements=model_from(served))
    with jobs.watching(job) as result:
        await_commit(job)
        pod = namespace.pod(job.files.job_id)
        other = tag.move("second")
        release(tmp_path / "index", "2.0")
        # A restart takes its image from the Job, whatever the store says.
        wait_for("the image's record", lambda: ImagePin.latest(job.files))
        damaged = ImagePin(image=tag.image, digest=other)
        job.files.store.write(ImagePin.key(job.files, 1), damaged.to_json())
        namespace.evict(pod)
        assert result() == ["first", FIRST]
    assert ImagePin.latest(job.files) == ImagePin(image=tag.image, digest=digest)
    recorded = PackagePins.latest(job.files)
    assert recorded.locked_requirements == "layers==1.0\nmodel==1.0\n"
    assert recorded.versions["baked"] == "1.0"


@pytest.mark.full_size
def test_job_that_its_script_leaves_alone_keeps_its_image(jobs, namespace, tag, monkeypatch):
    tag.move("first")
    connect(jobs, monkeypatch)
    handle = kinetic.run(jobs.load(PREEMPTED_ONCE.replace(*WITH_RELEASE))).run_async()
    jobs.started.append(job := jobs.client.job(handle.job_id))
    await_commit(job)
    wait_for("the image's record", lambda: ImagePin.latest(job.files))
    tag.move("second")
    namespace.evict(namespace.pod(job.files.job_id))
    wait_for("its pod to go", lambda: not namespace.get("pods"))
    assert jobs.result(job) == ["first", {}]


@pytest.mark.full_size
def test_commit_is_not_resumed_on_an_image_that_moved_unseen(jobs, namespace, tag):
    tag.move("first")
    await_commit(job := jobs.start(PREEMPTED_ONCE))
    tag.move("second", package="2.0")
    namespace.evict(namespace.pod(job.files.job_id))
    wait_for("its pod to go", lambda: not namespace.get("pods"))
    with pytest.raises(EnvironmentSetupError, match=r"baked 1\.0 -> 2\.0.*resume_from="):
        jobs.result(job)
    assert jobs.run("def main(): return 7", resume_from=job.files.job_id) == 7


@pytest.mark.full_size
def test_job_that_was_only_polled_keeps_its_image(jobs, namespace, tag, served):
    tag.move("first")
    job = jobs.start(PREEMPTED_ONCE.replace(*WITH_RELEASE), requirements=model_from(served))
    await_commit(job)
    wait_for("it to run", lambda: JobHandle(job).status() == "running")
    tag.move("second")
    namespace.evict(namespace.pod(job.files.job_id))
    wait_for("its pod to go", lambda: not namespace.get("pods"))
    assert jobs.result(job) == ["first", FIRST]


@pytest.mark.full_size
def test_short_job_with_no_requirements_records_its_image_and_packages(jobs, tag):
    digest = tag.move("first")
    job = jobs.start("def main():\n import platform\n return platform.python_version()")
    wait_for("the result", lambda: job.files.result(1, 0))
    assert jobs.result(job) == PackagePins.latest(job.files).python
    assert PackagePins.latest(job.files).versions.keys() > {"baked", "keras"}
    assert ImagePin.latest(job.files).digest == digest


@pytest.mark.full_size
@pytest.mark.parametrize("case", ["commit", "no commit", "edited", "deleted"])
def test_retry_after_the_tag_has_moved(jobs, tag, image, case):
    source, identity = FAILS_ONCE.replace(*WITH_RELEASE), new_identity()
    tag.move("first")
    with pytest.raises(RemoteError, match="first attempt"):
        jobs.result(job := jobs.start(source, case != "no commit", identity=identity))
    tag.move("second")
    identity = next_try(identity)
    if case == "deleted":
        absent = ImagePin(image=tag.image, digest="sha256:" + "0" * 64)
        job.files.store.write(ImagePin.key(job.files, 1), absent.to_json())
        with pytest.raises(EnvironmentSetupError, match="image of its first start, so push"):
            jobs.run(source, False, identity=identity)
        return
    if case == "edited":
        (own := Tag(image)).move("edited")
        jobs.connection["base_image"] = own.image
    expected = {"commit": "first", "no commit": "second", "edited": "edited"}[case]
    assert jobs.run(source, False, identity=identity) == [expected, {}]


@pytest.mark.full_size
@pytest.mark.parametrize("is_watched", [True, False])
def test_tag_that_moves_between_two_hosts_pulls(jobs, tag, image, served, tmp_path, is_watched):
    tag.move("first")
    override = late_second_host(image, f"{served}/go")
    job = jobs.start(EACH_HOST, is_watched, hosts=2, pod_override=override, max_preemptions=0)
    wait_for("host 0", lambda: PackagePins.latest(job.files))
    # With no watcher, only other packages show a host that its image is another.
    tag.move("second", package="1.0" if is_watched else "2.0")
    (tmp_path / "index" / "go").touch()
    if not is_watched:
        wait_for("host 1's result", lambda: job.files.result(1, 1))
    jobs.result(job)
    assert what_hosts_had(jobs) in (["first"] * 2, ["second"] * 2)
    assert sum(note.startswith("Starting again on one image") for note in jobs.notes) == 1


@pytest.mark.full_size
@pytest.mark.parametrize("installer", ["uv", "pip", "uv into a folder"])
def test_hosts_that_start_on_either_side_of_a_release(jobs, image, served, tmp_path, installer):
    if installer != "uv into a folder":
        jobs.connection["base_image"] = images.BASE
    if installer == "pip":
        jobs.connection["base_image"] = pip_only_image(tmp_path)
    options = {"pod_override": late_second_host(image, f"{served}/go"), "hosts": 2}
    job = jobs.start(EACH_HOST, False, requirements=model_from(served), **options)
    wait_for("host 0", lambda: PackagePins.latest(job.files), 240)
    release(tmp_path / "index", "2.0")
    (tmp_path / "index" / "go").touch()
    jobs.result(job)
    assert what_hosts_had(jobs) == ["None 1.0 1.0"] * 2
    assert any("layers 1.0 -> 2.0, model 1.0 -> 2.0" in line for line in jobs.lines)


@pytest.mark.full_size
def test_pip_only_image_without_a_storage_client_restarts_on_its_pins(jobs, served, tmp_path):
    jobs.connection["base_image"] = pip_only_image(tmp_path)
    # With one hash, pip wants one for every requirement. The pins have none.
    digest = hashlib.sha256(build_wheel(tmp_path / "index" / "extra", "gadget", "1.0").read_bytes())
    hashed = f"gadget==1.0 --hash=sha256:{digest.hexdigest()}"
    job = jobs.start(PREEMPTED_ONCE, requirements=[*model_from(served), hashed])
    wait_for("the commit", job.files.has_commits, 240)
    release(tmp_path / "index", "2.0")
    wait_for("the eviction", lambda: asyncio.run(job.backend.preempt(job.files.latest_record())))
    assert jobs.result(job) == FIRST
    assert not [line for line in jobs.lines if "model-2.0" in line]
