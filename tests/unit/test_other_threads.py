"""Packing a call looks at every thread's frames, while those threads come and go."""

import subprocess
import sys

import pytest

# Each collection runs a finalizer that lets other threads end, as closing a socket does.
BUSY = """
import gc, threading, time, types
from airflow_provider_kinetic.core.payload.call.top_level import _frames_in

class Garbage:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        time.sleep(0.004)

def nested(depth):
    return nested(depth - 1) if depth else time.sleep(0.002)

module = types.SimpleNamespace(namespace=globals())
for threshold in range(1, 100):
    gc.disable()
    gc.collect(0)
    threading.Thread(target=nested, args=[60]).start()
    Garbage()
    gc.set_threshold(gc.get_count()[0] + threshold)
    gc.enable()
    assert list(_frames_in(module)) and gc.isenabled()
"""


@pytest.mark.slow
def test_thread_that_ends_meanwhile_does_not_crash_the_worker():
    assert subprocess.run([sys.executable, "-c", BUSY], timeout=20, check=False).returncode == 0
