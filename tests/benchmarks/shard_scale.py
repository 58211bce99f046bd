"""`make bench-shards`: requests and memory of a script's local job, by its number of shards."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.testbed.minio import Minio

SCRIPT = """
import atexit, pathlib, sys
import airflow_provider_kinetic as kinetic

@kinetic.run(workers=2, cache=True)
def copy_all(documents):
    documents.map(lambda file, out: (out / "copy").write_bytes(file.read_bytes()))
    return kinetic.output_dir()

def note_memory(name):
    pathlib.Path("..", name).write_text(pathlib.Path("/proc/self/status").read_text())

job = copy_all.run_async(kinetic.Shards(sys.argv[1]))
note_memory("submitted")
pathlib.Path("../outputs").write_text(str(job.result()))
atexit.register(note_memory, "collected")  # By then a thread has deleted the leases.
"""


def names(count):
    return [f"{number // 1000:03}/{number:06}.txt" for number in range(count)]


def connection(**extra):
    return json.dumps({"conn_type": "kinetic", "extra": {"target": "local", **extra}})


@contextmanager
def on_s3(work, count):
    """Yield the shards' source, the script's variables, and ways to count requests and to read."""
    with Minio(work / "minio") as minio:
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
            for name in names(count):
                (member := tarfile.TarInfo(f"corpus/{name}")).size = len(name)
                archive.addfile(member, io.BytesIO(name.encode()))
        unpack = {"snowball-auto-extract": "true"}
        minio.boto().put_object(Bucket="models", Key="tar", Body=packed.getvalue(), Metadata=unpack)

        def requests():
            text = httpx.get(f"{minio.url}/minio/metrics/v3/api/requests", trust_env=False).text
            found = re.findall(r'(?m)^minio_api_requests_total\{name="(\w+)".*\} (\S+)', text)
            return Counter({name: int(float(total)) for name, total in found})

        env = {
            "AIRFLOW_CONN_MINIO": json.dumps(minio.connection()),
            "AIRFLOW_CONN_KINETIC_DEFAULT": connection(
                store="s3://jobs", aws_conn_id="minio", env=minio.env
            ),
        }
        yield "s3://models/corpus/", env, requests, minio.read


@contextmanager
def on_directory(work, count):
    for name in names(count):
        (file := work / "corpus" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(name)
    counting = shutil.copytree(Path(__file__).with_name("counting"), work / "counting")
    (calls := counting / "calls").mkdir()

    def requests():
        return Counter({tally.name: tally.stat().st_size for tally in calls.iterdir()})

    env = {"AIRFLOW_CONN_KINETIC_DEFAULT": connection(), "PYTHONPATH": str(counting)}
    yield str(work / "corpus"), env, requests, lambda path: Path(path).read_bytes()


def peak_megabytes(status):
    found = re.search(r"VmHWM:\s+(\d+) kB", status.read_text())
    return round(int(found[1]) * 1024 / 1e6) if found else 0  # A process that has ended has none.


def peaks_of_children(script):
    """Wait for the script, and return the peak memory of its runners and of their children."""
    peaks, parent = Counter(), psutil.Process(script.pid)
    while script.poll() is None:
        with suppress(psutil.Error, OSError):
            for child in parent.children(recursive=True):
                # Until it starts its own program, a child shows its parent's memory.
                if child.cmdline() != child.parent().cmdline():
                    kind = "runner" if child.ppid() == script.pid else "function"
                    peaks[kind] = max(
                        peaks[kind], peak_megabytes(Path(f"/proc/{child.pid}/status"))
                    )
        time.sleep(0.2)
    return dict(peaks)


def measure(store, count, work):
    (work / "script").mkdir()
    (work / "script" / "batch.py").write_text(SCRIPT)
    with {"s3": on_s3, "directory": on_directory}[store](work, count) as opened:
        source, env, requests, read = opened
        env |= {"AIRFLOW_HOME": str(work / "airflow"), "NO_GCE_CHECK": "true"}
        env |= {"AWS_EC2_METADATA_DISABLED": "true"}
        before, began = requests(), time.monotonic()
        command = [sys.executable, "batch.py", source]
        with subprocess.Popen(command, cwd=work / "script", env=os.environ | env) as script:
            peaks = peaks_of_children(script)
        assert script.returncode == 0
        made, seconds = requests() - before, time.monotonic() - began
        outputs = (work / "outputs").read_text()
        index = [json.loads(line) for line in read(f"{outputs}/_index.jsonl").splitlines()]
        assert [(line["name"], line["value"]) for line in index] == [
            (name, len(name)) for name in names(count)
        ]
        assert all(read(f"{outputs}/{n}/copy") == n.encode() for n in names(count)[::100])
    peaks |= {f"script, {when}": peak_megabytes(work / when) for when in ("submitted", "collected")}
    each = {name: round(total / count, 3) for name, total in made.most_common()}
    print(f"{count:,} shards on {store}, in {seconds:.0f} s. Peak MB: {peaks}")
    print(f"Requests for each shard: {made.total() / count:.2f} {each}", flush=True)


if __name__ == "__main__":
    for count in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder:
            measure(sys.argv[1], int(count), Path(folder))
