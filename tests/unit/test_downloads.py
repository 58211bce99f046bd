"""The trees, archives and log pages that the tab serves, of local jobs in a directory and on S3."""

import asyncio
import dataclasses
import inspect
import json
import os
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from airflow_provider_kinetic.core.reports import outputs
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.ui import archive, downloads, logs
from airflow_provider_kinetic.ui.lookup import FoundJob, TaskStore
from dev.stack import wait_for
from tests.folders import looks, make_checkpoints
from tests.jobs import new_identity

pytestmark = pytest.mark.slow

ODD_NAMES = ["-rf", "a\nb", "<b>&#?", "back\\slash", "é" * 120 + "/" + "x" * 200]
CHECKPOINTS = f"""
import os, time
import airflow_provider_kinetic as kinetic
{inspect.getsource(make_checkpoints)}
def main(names, signal_file):
    for name in names:
        (kinetic.output_dir() / name).parent.mkdir(exist_ok=True)
        (kinetic.output_dir() / name).write_text(name)
    make_checkpoints(kinetic.output_dir())
    kinetic.commit()
    while not os.path.exists(signal_file):
        time.sleep(0.1)
"""
THREE_FILES = """
    import airflow_provider_kinetic as kinetic
    def main():
        for name in "abz":
            (kinetic.output_dir() / name).write_bytes(bytes(3 * 2**20))
"""


@pytest.fixture
def on_s3(jobs, minio, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_MINIO", json.dumps(minio.connection()))
    jobs.connection |= {"store": f"s3://jobs/{uuid.uuid4().hex}", "aws_conn_id": "minio"}
    yield
    jobs.stop_all()


@pytest.fixture(params=["directory", "s3"])
def _either_store(request):
    if request.param == "s3":
        request.getfixturevalue("on_s3")


def found(job, output_dir=None):
    store = TaskStore(job.files.store, job.stores, None, is_trusted=True)
    return FoundJob(store, job.files, job.files.latest_record(), output_dir=output_dir)


def blocks_of(tree, folder=""):
    return archive.stream(tree, folder, tree.contents(folder), "top")


def untar(content, target):
    target.mkdir()
    return subprocess.run(["tar", "xzf", "-"], input=content, cwd=target, check=False).returncode


def unpacked(tree, target, folder=""):
    assert untar(b"".join(blocks_of(tree, folder)), target) == 0
    assert os.listdir(target) == ["top"]  # noqa: PTH208
    return looks(target / "top")


def ended(jobs, *args, **options):
    jobs.result(job := jobs.start(*args, **options))
    return job


@pytest.mark.usefixtures("_either_store")
def test_archives_of_a_running_jobs_commit_and_of_its_outputs_are_as_its_folder_was(jobs, tmp_path):
    for name in ODD_NAMES:
        (tmp_path / "plain" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "plain" / name).write_text(name)
    make_checkpoints(tmp_path / "plain")
    # An empty folder's time is not restored.
    expected = looks(tmp_path / "plain") | {"empty": pytest.approx(2e18, rel=0.5)}
    job = jobs.start(CHECKPOINTS, ODD_NAMES, str(tmp_path / "end"))
    commit = wait_for("the commit", lambda: downloads.commit_of(found(job)))
    assert downloads.outputs_of(found(job)) is None
    assert unpacked(commit, tmp_path / "commit") == expected
    (tmp_path / "end").touch()
    jobs.result(job)
    assert downloads.commit_of(found(job)) is None
    tree = downloads.outputs_of(found(job))
    assert unpacked(tree, tmp_path / "outputs") == expected

    # A link that would lead out of the archive is a copy.
    latest = unpacked(tree, tmp_path / "latest", "latest/")
    assert latest.keys() == {"weights", "run", "alias", "previous", "previous/weights"}
    assert (latest["alias"], latest["previous/weights"][0]) == ("weights", b"epoch-6/weights")
    for each in (tree, commit):
        names = [child["name"] for child in each.level("epoch-7/")["children"]]
        assert names == [f"epoch-7/{name}" for name in ("alias", "previous/", "run", "weights")]
        assert [child["name"] for child in each.level("em")["children"]] == ["empty/"]


@pytest.mark.parametrize("size", [None, 5, 3 * 2**20, 4 * 2**20])
def test_file_that_changes_midway_gives_an_archive_that_tar_refuses(
    jobs, tmp_path, monkeypatch, size
):
    monkeypatch.setattr(outputs, "CLOCK_SKEW", 0)
    place = tmp_path / "store" / "shared"
    job = ended(jobs, THREE_FILES, output_dir=str(place))
    blocks = blocks_of(downloads.outputs_of(found(job)))
    received = [next(blocks)]
    if size is None:
        (place / "z").unlink()
    else:
        (place / "z").write_bytes(b"x" * size)
    with pytest.raises(KineticError, match="shared/z"):
        received.extend(blocks)
    assert sum(map(len, received)) > 5 * 2**20
    assert untar(b"".join(received), tmp_path / "out") != 0


def test_file_that_is_emptied_and_not_yet_newer_is_not_the_jobs(jobs, tmp_path):
    place = tmp_path / "store" / "shared"
    job = ended(jobs, THREE_FILES, output_dir=str(place))
    before = (place / "z").stat()
    (place / "z").write_bytes(b"")
    os.utime(place / "z", ns=(before.st_atime_ns, before.st_mtime_ns))
    tree = downloads.outputs_of(found(job))
    assert [child["is_served"] for child in tree.level("")["children"]] == [True, True, False]
    with pytest.raises(KineticError, match="shared/z"):
        list(blocks_of(tree))


def test_links_that_a_job_forged_lead_nowhere_and_lose_nothing(jobs, on_s3, minio, tmp_path):
    job = ended(jobs, "def main(): pass")
    prefix = job.files.default_output_uri.removeprefix("s3://jobs/")
    forged = {"a/x": ",..%2F..", "b": "%2Fetc%2Fpasswd", "c": "c", "d": "missing", "longer": "b"}
    for name, links in forged.items():
        fields = {"Body": name.encode(), "Metadata": {"kinetic-links": links}}
        minio.boto().put_object(Bucket="jobs", Key=f"{prefix}/{name}", **fields)
    files = unpacked(downloads.outputs_of(found(job)), tmp_path / "out")
    assert {name: files[name][0] for name in forged} == {name: name.encode() for name in forged}


def test_nothing_outside_a_directory_is_listed_or_read(jobs, tmp_path):
    job = ended(jobs, THREE_FILES)
    (tmp_path / "private").mkdir()
    (tmp_path / "private" / "key").write_text("secret")
    Path(job.files.default_output_uri, "folder").symlink_to(tmp_path / "private")
    tree = downloads.outputs_of(found(job))
    for folder in ("folder/", "../", "/", f"{tmp_path}/private/", "a\0/"):
        assert (tree.level(folder)["children"], tree.contents(folder)) == ([], {})
    Path(job.files.default_output_uri, "file").symlink_to(tmp_path / "private" / "key")
    with pytest.raises(KineticError, match="/file"):
        list(blocks_of(tree))


def test_level_of_a_huge_folder_takes_one_request_and_says_that_it_is_cut(jobs, on_s3, minio):
    job = ended(jobs, "def main(): pass")
    store = job.stores.open(job.files.default_output_uri)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: store.write(f"shards/{number:04}/out", b""), range(1010)))
    tree, requests = downloads.outputs_of(found(job)), []
    store.client.get().meta.events.register("before-send.s3", lambda **_: requests.append(1))
    level = tree.level("shards/")
    assert (len(level["children"]), level["has_more"], len(requests)) == (500, True, 1)
    level = tree.level("shards/100")
    assert [each["name"] for each in level["children"]] == [f"shards/100{n}/" for n in range(10)]
    assert not level["has_more"]


def test_stopped_jobs_commit_is_served_after_the_next_job_has_moved_it_aside(jobs, tmp_path):
    place, identity = str(tmp_path / "store" / "shared"), new_identity()
    never = str(tmp_path / "never")
    job = jobs.start(CHECKPOINTS, [], never, output_dir=place, identity=identity)
    wait_for("the commit", lambda: downloads.commit_of(found(job)))
    asyncio.run(job.stop())
    cleared = dataclasses.replace(identity, generation=1)
    jobs.run(THREE_FILES, output_dir=place, identity=cleared)
    assert not Path(place, "serve.sh").exists()
    tree = downloads.outputs_of(found(job))
    assert tree.note == "This is the job's last commit, number 1."
    content, _, is_executable = unpacked(tree, tmp_path / "out")["serve.sh"]
    assert (content, is_executable) == (b"serve.sh", True)


def test_pages_give_every_line_of_the_log_once_in_either_direction(jobs):
    files = jobs.client.job("job-1").files
    lines = [f"{number} {'x' * 9000 * (number > 200)}" for number in range(1, 301)]
    for first in range(0, 300, 2):
        files.write_log(1, 0, first + 1, f"{lines[first]}\n{lines[first + 1]}\n".encode())
    forward, backward = [logs.page(files, 1, 0, 0, None)], [logs.page(files, 1, 0, None, None)]
    while forward[-1]["end"] < 150:
        forward.append(logs.page(files, 1, 0, forward[-1]["end"], None))
    while backward[0]["start"] > 0:
        backward.insert(0, logs.page(files, 1, 0, None, backward[0]["start"]))
    for pages in (forward, backward):
        assert [line for page in pages for line in page["lines"]] == lines
        assert all(page["lines"][0].startswith(f"{page['first_line']} ") for page in pages)
        assert max(len("".join(page["lines"])) for page in pages) < 300_000
