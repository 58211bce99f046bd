"""Counts the calls of directory stores, in each Python that has this folder on its PYTHONPATH.

A call adds a byte to its method's file in `calls` beside this one, so a killed process loses none.
"""

import threading
from pathlib import Path

from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore

inside = threading.local()


def counted(method):
    tally = (Path(__file__).with_name("calls") / method.__name__).open("ab", buffering=0)

    def call(*args, **kwargs):
        if getattr(inside, "a_call", False):
            return method(*args, **kwargs)
        tally.write(b".")
        inside.a_call = True
        try:
            return method(*args, **kwargs)
        finally:
            inside.a_call = False

    return call


for name, member in list(vars(DirectoryStore).items()):
    if callable(member) and not name.startswith("_"):
        setattr(DirectoryStore, name, counted(member))
