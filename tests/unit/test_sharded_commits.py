"""`commit(sharded=True)`: a host downloads another's shard only when a process opens it."""

import hashlib
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.outputs import leases
from airflow_provider_kinetic.runtime.process import descendants
from airflow_provider_kinetic.runtime.stores import Stores
from tests.hosts import Host, contents

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has file leases")

SIZE = 2**20


def shard(host, step=1):
    return random.Random(f"{host} {step}").randbytes(SIZE // 2).hex()


class CountingStore:
    """A real store that counts the whole shards which go each way."""

    def __init__(self, store):
        self.store, self.downloads, self.uploads = store, 0, 0
        self.lock = threading.Lock()

    def __getattr__(self, name):
        return getattr(self.store, name)

    def download(self, key, target, *meter):
        self.store.download(key, target, *meter)
        if not target.is_relative_to(self.root):  # Else it is a copy within the store.
            with self.lock:
                self.downloads += target.stat().st_size // SIZE

    def upload(self, key, source, *meter):
        with self.lock:
            self.uploads += source.stat().st_size // SIZE
        self.store.upload(key, source, *meter)


@pytest.fixture
def store(tmp_path):
    return CountingStore(Stores().open(str(tmp_path / "store")))


@pytest.fixture
def start(store, tmp_path):
    """Commit a shard and a small file from each of three hosts. Return what starts an attempt."""

    def start(attempt, hosts=3):
        store.downloads = store.uploads = 0
        paths = (tmp_path / f"{attempt}-{n}" for n in range(hosts))
        return [Host(store, path, attempt, n, hosts).restore() for n, path in enumerate(paths)]

    for n, host in enumerate(start(1)):
        (host.path / "ckpt").mkdir()
        host.write(**{f"ckpt/{n}": shard(n), f"small-{n}": str(n)}).commit(sharded=True)
    return start


def everything(folder="ckpt"):
    return {f"{folder}/{n}": shard(n) for n in range(3)} | {f"small-{n}": str(n) for n in range(3)}


def test_listing_and_stat_are_right_and_download_nothing(store, start, tmp_path):
    host = start(2)[0]
    for n in range(3):
        before, now = (tmp_path / f"1-{n}/ckpt/{n}").stat(), (host.path / f"ckpt/{n}").lstat()
        assert (now.st_size, now.st_mode, now.st_mtime) == (SIZE, before.st_mode, before.st_mtime)
        assert (host.path / f"small-{n}").read_text() == str(n)
    assert sorted(p.name for p in host.path.glob("ckpt/*") if p.is_file()) == ["0", "1", "2"]
    assert ((host.path / "ckpt/0").read_text(), store.downloads) == (shard(0), 3)


def through_a_link(path):
    (link := path.with_name("link")).hardlink_to(path)
    path.unlink()
    return link.read_text()


def after_appending(path):
    with path.open("a") as file:
        file.write("!")
    return path.read_text().removesuffix("!")


READERS = {
    "open": Path.read_text,
    "copy": lambda path: Path(shutil.copy2(path, path.with_name("copy"))).read_text(),
    "rename": lambda path: path.rename(path.with_name("moved")).read_text(),
    "hard link": through_a_link,
    "append": after_appending,
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_any_reader_gets_the_shard_and_only_that_one_is_downloaded(store, start, read):
    assert read(start(2)[0].path / "ckpt/2") == shard(2)
    assert store.downloads == 3 + 1


def test_another_number_of_hosts_downloads_everything(store, start):
    hosts = start(2, hosts=2)
    assert store.downloads == 6
    assert [contents(host.path) for host in hosts] == [everything()] * 2


def test_disk_without_leases_downloads_everything(store, start, monkeypatch):
    monkeypatch.setattr(leases.Lease, "take", lambda _: False)
    host = start(2)[0]
    assert (store.downloads, contents(host.path)) == (9, everything())


@pytest.mark.parametrize("folder", ["ckpt", "renamed"])
@pytest.mark.parametrize("commits", [0, 2])
def test_shards_are_kept_through_commits_and_saved_without_moving(store, start, folder, commits):
    hosts = start(2)
    for host in hosts:
        (host.path / "ckpt").rename(host.path / folder)
        for _ in range(commits):
            host.commit(sharded=True)
    assert (store.downloads, store.uploads) == (3, 0)
    for host in start(3) if commits else hosts:
        host.succeed()
    assert store.downloads == 3
    assert contents(store.root / "outputs/job-1") == everything(folder)


def test_commit_of_one_host_has_the_shards_that_it_never_downloaded(store, start):
    start(2)[1].commit(all_hosts=False)
    assert (store.downloads, store.uploads) == (3, 0)
    assert contents(start(3)[0].path) == everything()


def test_deleted_checkpoint_is_gone_and_was_never_downloaded(store, start):
    for n, host in enumerate(start(2)):
        shutil.rmtree(host.path / "ckpt")
        host.write(**{f"next-{n}": shard(n, 2), f"small-{n}": "2"}).commit(sharded=True)
    assert store.downloads == 3
    expected = {f"next-{n}": shard(n, 2) for n in range(3)} | {f"small-{n}": "2" for n in range(3)}
    assert contents(start(3)[0].path) == expected


def test_shard_is_still_there_to_open_after_its_owner_has_replaced_it(start):
    hosts = start(2)
    for step in (2, 3):
        for n, host in enumerate(hosts):
            host.write(**{f"ckpt/{n}": shard(n, step)}).commit(sharded=True)
    assert (hosts[0].path / "ckpt/1").read_text() == shard(1)
    hosts[0].commit(sharded=True)
    assert (start(3)[0].path / "ckpt/1").read_text() == shard(1, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "seconds", [pytest.param(None, id="brief"), pytest.param(60, marks=pytest.mark.full_size)]
)
def test_program_waits_for_a_download_that_outlasts_a_lease(store, start, monkeypatch, seconds):
    def slow_download(*arguments):
        time.sleep(seconds or 3)
        store.store.download(*arguments)

    host = start(2)[0]
    monkeypatch.setattr(store, "download", slow_download)
    if seconds is None:
        monkeypatch.setattr(leases, "_break_seconds", lambda: 2)
    command = ["cat", host.path / "ckpt/1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as cat:
        # The job is only this program, and not the servers that other tests have started.
        job = [each for each in descendants.descendants(os.getpid()) if each.pid == cat.pid]
        monkeypatch.setattr(descendants, "descendants", lambda *_: job)
        try:
            assert cat.communicate(timeout=90)[0] == shard(1)
        finally:
            cat.kill()
    host.folder.placeholders.raise_if_failed()


def test_sharded_commit_of_one_host_is_refused():
    with pytest.raises(ConfigurationError, match="leave out all_hosts=False"):
        kinetic.commit(all_hosts=False, sharded=True)


RESTARTS = """
    import glob, hashlib, os, signal, subprocess, time
    import airflow_provider_kinetic as kinetic
    def main(store, is_damaged):
        out, host = kinetic.output_dir(), kinetic.host_index()
        if os.environ["KINETIC_ATTEMPT"] == "1":
            (out / f"shard-{host}").write_bytes(bytes([host + 1]) * 2**22)
            kinetic.commit(sharded=True)
            while len(glob.glob(f"{store}/jobs/*/commits/manifests/*.json")) < 2:
                time.sleep(0.05)
            if host == 0:
                os.kill(os.getppid(), signal.SIGTERM)
            time.sleep(600)
        if host == 0:
            on_disk = sum(path.stat().st_blocks * 512 for path in out.iterdir()) / 2**22
            for path in glob.glob(f"{store}/jobs/*/commits/files/1-1/*") if is_damaged else ():
                open(path, "w").close()
            digest = subprocess.check_output(["sha256sum", out / "shard-1"], text=True).split()[0]
            print("has read it")
            return round(on_disk, 1), digest
"""


@pytest.mark.slow
def test_job_has_only_its_own_shard_until_it_reads_another(jobs):
    on_disk, digest = jobs.run(RESTARTS, jobs.client.store.uri, False, hosts=2)
    assert (on_disk, digest) == (1, hashlib.sha256(b"\2" * 2**22).hexdigest())


@pytest.mark.slow
def test_job_that_opens_a_damaged_shard_fails_before_it_reads(jobs):
    with pytest.raises(KineticError, match="shard-1 of the job's last commit is damaged"):
        jobs.run(RESTARTS, jobs.client.store.uri, True, hosts=2)
    assert not any("has read it" in line for line in jobs.lines)
