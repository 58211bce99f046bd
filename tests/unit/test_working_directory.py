"""What a job saves beside its code is kept, and is there again after a restart."""

import os
import runpy
import shutil
import threading
import time
from pathlib import Path

import pytest

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.exceptions import RemoteError
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.outputs.working_directory import WorkingDirectory
from airflow_provider_kinetic.runtime.runner import committer
from airflow_provider_kinetic.runtime.runner.committer import AutomaticCommits, Committer
from airflow_provider_kinetic.runtime.runner.metrics_uploader import MetricsUploader
from airflow_provider_kinetic.runtime.stores import Stores
from dev.stack import wait_for
from tests.hosts import Host, contents

SAVES = """
    import os, pathlib
    def main(files, fails):
        import helper
        for name, text in files.items():
            pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
            pathlib.Path(name).write_text(text.replace("$TOKEN", os.environ["HF_TOKEN"]))
        if fails:
            raise ValueError
"""
KEPT = {
    "model.keras": "weights",
    "trainer_output/checkpoint-3/tokenizer.json": "{}",
    "labels.txt": "changed",
    "password_strength.bin": "\0binary",
    "crawl.jsonl": "ftp://user:guest@example.org\n" * 3000,
    "keep.tmp": "named by a ! line",
    "checkpoint/.metadata": "as torch.distributed.checkpoint writes",
    "outputs/run/.hydra/config.yaml": "rate: 0.1",
}
LEFT = {
    ".netrc": "hidden",
    ".cache/base-model": "hidden",
    ".settings/tool": "hidden",
    "clone/.git/config": "a tool's",
    "home/.docker/config.json": "a tool's",
    "home/.netrc": "machine example.org password guest",
    "cache/CACHEDIR.TAG": "",
    "cache/shard": "in a cache",
    "key.json": "-----BEGIN PRIVATE KEY-----",
    "auth.txt": "$TOKEN\n",
    "scratch/deep/file": "listed",
    "other.tmp": "listed",
}


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
def test_all_that_a_job_made_is_saved_but_hidden_files_caches_credentials_and_ignored_ones(
    jobs, fails
):
    jobs.write("helper.py", "")
    jobs.write("labels.txt", "as sent")
    jobs.write(".kineticignore", "scratch/\n*.tmp\n!keep.tmp")
    job = jobs.start(SAVES, KEPT | LEFT, fails, env_vars={"HF_TOKEN": "token-0123"})
    if fails:
        with pytest.raises(RemoteError):
            jobs.result(job)
    else:
        jobs.result(job)
    saved = Path(job.files.default_output_uri)
    assert os.listdir(saved) == ["working-directory"]  # noqa: PTH208
    assert contents(saved / "working-directory") == KEPT
    log = "\n".join(jobs.lines)
    assert f"Saving 8 file(s), {len(''.join(KEPT.values())):,} bytes, of the working" in log
    assert "credentials: auth.txt, home/.netrc, key.json." in log
    assert "hidden: .netrc, .settings." in log
    assert "lists them: other.tmp, scratch/deep/file." in log


TRAINS = """
    import os, pathlib, signal, time
    import airflow_provider_kinetic as kinetic
    def main():
        done = pathlib.Path("state/epoch")
        for epoch in range(int(done.read_text()) if done.exists() else 0, 4):
            done.parent.mkdir(exist_ok=True)
            with open("log.csv", "a") as log:
                print(epoch, file=log)
            if epoch == 0:
                pathlib.Path("best.keras").write_text("of epoch 0")
                os.symlink("best.keras", "best")
            if epoch == 2 and os.environ.get("KINETIC_ATTEMPT") == "1":
                os.kill(os.getppid(), signal.SIGTERM)
                time.sleep(60)
            done.write_text(str(epoch + 1))
            kinetic.commit()
        return [open("best").read(), os.readlink("best")]
"""


@pytest.mark.slow
def test_restart_has_the_working_directory_of_the_last_commit(jobs, tmp_path, monkeypatch):
    job = jobs.start(TRAINS)
    result = jobs.result(job)
    assert job.files.latest_record().preemptions == 1
    (tmp_path / "plain").mkdir()
    monkeypatch.chdir(tmp_path / "plain")
    assert result == runpy.run_path(str(jobs.bundle / "dag_file.py"))["main"]()
    assert contents(Path(job.files.default_output_uri, "working-directory")) == contents(".")


INBOX = """
    import os, pathlib, signal, time
    import airflow_provider_kinetic as kinetic
    def main():
        for file in sorted(pathlib.Path("inbox").glob("*.txt")):
            if file.stem == "3" and os.environ.get("KINETIC_ATTEMPT") in ("1", "2"):
                kinetic.commit()
                os.kill(os.getppid(), signal.SIGTERM)
                time.sleep(60)
            with open("done.txt", "a") as done:
                done.write(file.read_text())
            file.unlink()
            if os.path.isdir("new"):
                os.rename("new", "old")
        return [open("done.txt").read(), os.path.exists("new"), os.listdir("old")]
"""


@pytest.mark.slow
def test_sent_files_that_the_job_deleted_stay_deleted_after_restarts(jobs, monkeypatch):
    for name in ("inbox/1.txt", "inbox/2.txt", "inbox/3.txt", "new/a.txt"):
        jobs.write(name, Path(name).stem)
    job = jobs.start(INBOX)
    result = jobs.result(job)
    assert job.files.latest_record().preemptions == 2
    monkeypatch.chdir(jobs.bundle)
    assert result == runpy.run_path("dag_file.py")["main"]() == ["123", False, ["a.txt"]]


@pytest.mark.slow
def test_files_written_above_the_bundle_and_into_an_input_are_saved(jobs, tmp_path):
    (data := tmp_path / "base").mkdir()
    for name in ("config", "weights"):
        (data / name).write_text("as given")
    jobs.write(".kineticignore", "*.arrow")
    source = """
        import os, pathlib
        def main(base):
            os.makedirs("../models")
            for name in ("../models/a", "../../b", f"{base}/weights", f"{base}/cache.arrow"):
                pathlib.Path(name).write_text("trained")
    """
    jobs.result(job := jobs.start(source, Data(data)))
    assert contents(Path(job.files.default_output_uri, "working-directory")) == dict.fromkeys(
        ["_parent_/models/a", "_parent_/_parent_/b", "_inputs_/1/base/weights"], "trained"
    )
    assert contents(data) == {"config": "as given", "weights": "as given"}


@pytest.mark.slow
def test_path_that_host_1_returns_leads_to_its_own_file(jobs):
    source = """
        import airflow_provider_kinetic as kinetic
        def main():
            (best := kinetic.output_dir() / "best").write_text(str(kinetic.host_index()))
            return best if kinetic.host_index() else None
    """
    best = Path(jobs.run(source, hosts=2))
    assert contents(best.parent) == {"best": "1", "hosts/0/best": "0"}


@pytest.fixture
def store(tmp_path):
    return Stores().open(str(tmp_path / "store"))


@pytest.fixture
def start(store, tmp_path):
    """Start an attempt whose working directory is a subfolder of the source, and restore it."""

    def start(attempt):
        scratch = Scratch(tmp_path / str(attempt))
        (scratch.source / "dags").mkdir(parents=True)
        scratch.work.symlink_to(scratch.source / "dags")
        host = Host(store, scratch.outputs, attempt, work=WorkingDirectory(scratch, {}))
        return host.restore(), scratch

    return start


def test_files_above_it_and_a_folder_of_the_same_name_go_back_where_they_were(store, start):
    host, scratch = start(1)
    (host.path / "working-directory").mkdir()
    host.write(**{"working-directory/model": "last week's"})
    (scratch.work / "model").write_text("this week's")
    (scratch.source / "above").write_text("above")
    (scratch.work / "input").symlink_to(store.root.parent)
    host.commit()
    host, scratch = start(2)
    assert contents(scratch.source) == {"dags/model": "this week's", "above": "above"}
    assert contents(host.path) == {"working-directory/model": "last week's"}
    host.succeed()
    assert contents(store.root / "outputs/job-1") == {
        "working-directory/model": "last week's",
        "working-directory-2/model": "this week's",
        "working-directory-2/_parent_/above": "above",
    }


def test_file_of_a_library_that_is_rewritten_or_deleted_fails_no_commit(start, monkeypatch):
    host, scratch = start(1)
    (scratch.work / "status").write_text("committed")
    host.commit()
    (scratch.work / "status").write_text("listed")
    (scratch.work / "temporary").write_text("soon gone")
    copy = shutil.copyfile

    def meddle(source, target):
        if source.name == "status":
            source.write_text("half")
        if source.name == "temporary":
            source.unlink()
        copy(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", meddle)
        host.write(model="new").commit()
    host, scratch = start(2)
    assert (contents(scratch.work), contents(host.path)) == (
        {"status": "committed"},
        {"model": "new"},
    )


def test_resumable_program_is_committed_between_its_saves_beside_a_growing_log(
    store, start, monkeypatch
):
    monkeypatch.setattr(committer, "INTERVAL", 0.01)
    monkeypatch.setattr(committer, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(committer, "_SMALL_BYTES", 100)
    host, scratch = start(1)
    metrics = MetricsUploader(JobFiles(store, "job-1"), 1, 0, scratch.metrics)
    handler = Committer(host.commits, scratch, host.said.append, metrics, range(1))
    commits = AutomaticCommits(host.folder, handler, host.said.append)
    parts, has_saved, listing = iter(range(6)), threading.Event(), host.folder.listing

    def go_on_and_list(*arguments):
        """The program moves on between any two looks, however busy this machine is."""
        with (host.path / "log").open("a") as log, (host.path / "model").open("a") as model:
            log.write(".")
            if next(parts, None) is None:
                has_saved.set()
            else:
                assert not host.said
                model.write("x" * 1000)
        time.sleep(0.01)
        return listing(*arguments)

    monkeypatch.setattr(host.folder, "listing", go_on_and_list)
    commits.start()
    wait_for("a commit", lambda: host.said)
    commits.stop()
    handler.stop()
    assert has_saved.is_set()
    assert contents(start(2)[0].path)["model"] == "x" * 6000
