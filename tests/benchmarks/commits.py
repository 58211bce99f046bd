"""`make bench-commits`: how long a commit of 1 GiB holds up a function, blocking and not.

The job is a local one, and its store the stand-in bucket, which takes in 100 MB a second in all.
"""

import os
import statistics
import tempfile
import threading
import time
from pathlib import Path

from tests.jobs import Jobs
from tests.testbed.bucket import Bucket, Handler

ROUNDS = 3
BYTES_PER_SECOND = 100e6
MEASURES = """
    import os, re, time
    import airflow_provider_kinetic as kinetic

    def peak_megabytes(pid):
        status = open(f"/proc/{pid}/status").read()
        return int(re.search(r"VmHWM:\\s+(\\d+)", status)[1]) * 1024 / 1e6

    def main(wait):
        checkpoint = kinetic.output_dir() / "checkpoint"
        with checkpoint.open("wb") as file:
            for _ in range(1024):
                file.write(os.urandom(2**20))
        began = time.monotonic()
        kinetic.commit(wait=wait)
        held_up = time.monotonic() - began
        kinetic.commit()  # It waits for the upload.
        stored = time.monotonic() - began
        checkpoint.unlink()
        return held_up, stored, peak_megabytes(os.getppid()) + peak_megabytes(os.getpid())
"""


class SlowReader:
    """A request's body, of which all connections together read `BYTES_PER_SECOND`."""

    lock, free_at = threading.Lock(), 0.0

    def __init__(self, file):
        self.file = file

    def __getattr__(self, name):
        return getattr(self.file, name)

    def read(self, size):
        with self.lock:
            start = max(SlowReader.free_at, time.monotonic())
            SlowReader.free_at = end = start + size / BYTES_PER_SECOND
        data = self.file.read(size)
        time.sleep(max(0, end - time.monotonic()))
        return data


class SlowHandler(Handler):
    def setup(self):
        super().setup()
        self.rfile = SlowReader(self.rfile)


def measure(wait):
    with tempfile.TemporaryDirectory() as work, Bucket(Path(work, "bucket")) as bucket:
        bucket.RequestHandlerClass = SlowHandler
        threading.Thread(target=bucket.serve_forever, daemon=True).start()
        os.environ.update(STORAGE_EMULATOR_HOST=bucket.url, NO_GCE_CHECK="true")
        os.sync()
        with Jobs(Path(work), target="local", store="gs://jobs") as jobs:
            result = jobs.run(MEASURES, wait)
        assert "Commit 1 is stored (1 file(s) sent)" in jobs.lines
        bucket.shutdown()
        return result


def main():
    runs = {True: [], False: []}
    for _ in range(ROUNDS):
        for wait, results in runs.items():
            results.append(measure(wait))
    medians = {}
    for wait, results in runs.items():
        held_up, stored, memory = zip(*results, strict=True)
        medians[wait] = statistics.median(held_up)
        print(
            f"wait={wait!s:5} holds up {medians[wait]:4.1f} s ({min(held_up):.1f} to "
            f"{max(held_up):.1f}), stored after {statistics.median(stored):.1f} s, "
            f"{max(memory):.0f} MB"
        )
    print(f"ratio {medians[False] / medians[True]:.2f}")


if __name__ == "__main__":
    main()
