"""`make bench-transfers`: inputs to a bucket and back, beside the client's own transfer manager.

Each move is a process of its own, timed once its imports are done. The bucket is the stand-in.
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from google.cloud.storage import Client, transfer_manager

from airflow_provider_kinetic.core.submit import input_upload
from airflow_provider_kinetic.runtime.contract.protocol import Input
from airflow_provider_kinetic.runtime.runner.input_download import InputDownloader
from airflow_provider_kinetic.runtime.stores import Stores
from airflow_provider_kinetic.runtime.stores.gcs.client import GcsClient
from airflow_provider_kinetic.runtime.stores.local_files import digest_of

ROUNDS = 3


def ours(direction, path, uri):
    store = Stores(gs=GcsClient()).open("gs://jobs")
    if direction == "down":
        return (
            InputDownloader(path, Stores(gs=store.client), lambda _: None)
            .place([Input(uri)])
            .paths[0]
        )
    return input_upload.upload(path, store, lambda _: None).uri


def managers(kind, direction, path, uri):
    bucket, options = Client(project=None).bucket("jobs"), {"worker_type": kind}
    if direction == "up" and path.is_file():
        transfer_manager.upload_chunks_concurrently(str(path), bucket.blob("file"), **options)
        return "file"
    if uri == "file":
        transfer_manager.download_chunks_concurrently(bucket.blob(uri), str(path), **options)
    elif direction == "up":
        names = list(files_under(path))
        transfer_manager.upload_many_from_filenames(
            bucket, names, str(path), raise_exception=True, **options
        )
    else:
        names = [blob.name for blob in bucket.list_blobs()]
        transfer_manager.download_many_to_path(
            bucket, names, str(path), raise_exception=True, **options
        )
    return str(path)


def move(mover, direction, path, uri):
    began, arguments = time.monotonic(), (direction, Path(path), uri)
    place = ours(*arguments) if mover == "ours" else managers(mover, *arguments)
    seconds = time.monotonic() - began
    # Not getrusage, whose peak starts at that of the parent.
    kibibytes = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps([place, seconds, kibibytes * 1024 / 1e6]))


def create(path, kind, scale):
    if kind == "large":
        block = os.urandom(10**7)
        with path.open("wb") as file:
            file.writelines(b"%010d" % number + block[10:] for number in range(200 * scale))
        return
    for number in range(10_000 * scale):
        (folder := path / str(number // 1000)).mkdir(parents=True, exist_ok=True)
        (folder / str(number)).write_bytes(os.urandom(4096))


def files_under(folder):
    return {
        path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()
    }


def digests(path):
    return (
        digest_of(path)
        if path.is_file()
        else {n: digest_of(p) for n, p in files_under(path).items()}
    )


def remove(path):
    path.unlink() if path.is_file() else shutil.rmtree(path)


@contextmanager
def empty_bucket(folder):
    command = [sys.executable, Path(__file__).parents[1] / "testbed" / "bucket.py", folder]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        url = server.stdout.readline().strip()
        yield {**os.environ, "STORAGE_EMULATOR_HOST": url, "NO_GCE_CHECK": "true"}


def round_trip(work, kind, scale, mover):
    """Yield each direction's seconds and megabytes, having checked that what came back is whole."""
    create(source := work / "source", kind, scale)
    expected, place = digests(source), ""
    with empty_bucket(work / "bucket") as env:
        for direction in ("up", "again", "down") if mover == "ours" else ("up", "down"):
            if direction == "down":
                remove(source)
            os.sync()
            command = [sys.executable, __file__, mover, direction, source, place]
            place, *cost = json.loads(subprocess.check_output(command, env=env))
            yield direction, cost
    assert digests(Path(place)) == expected
    remove(source)


def main(scale):
    movers = ("ours", "thread", "process") if scale == 1 else ("ours",)
    for kind, title in (
        ("large", f"one {2 * scale} GB file"),
        ("small", f"{10_000 * scale} files"),
    ):
        costs = defaultdict(list)
        with tempfile.TemporaryDirectory() as work:
            for mover in movers * (ROUNDS if scale == 1 else 1):
                for direction, cost in round_trip(Path(work), kind, scale, mover):
                    costs[direction, mover].append(cost)
        for (direction, mover), runs in sorted(costs.items(), reverse=True):
            seconds, memory = zip(*runs, strict=True)
            peak = f"{max(memory):4.0f} MB" * (mover != "process")  # Its workers are not counted.
            took = f"{statistics.median(seconds):5.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
            print(
                f"{title:16} {direction:6} {mover:8} {took} {peak}",
                flush=True,
            )


if __name__ == "__main__":
    main(int(sys.argv[1])) if len(sys.argv) == 2 else move(*sys.argv[1:])
