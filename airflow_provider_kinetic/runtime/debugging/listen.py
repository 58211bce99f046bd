"""Runs in a user process of a job with ``debug=True``, and holds it until a debugger attaches."""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
import zipfile
from dataclasses import dataclass, replace

from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.contract.protocol import CallSettings
from airflow_provider_kinetic.runtime.contract.scratch import Scratch

LOOPBACK = "127.0.0.1"
_USUAL_PORT = 5678
_LISTED_FILES = 50
_POLL_INTERVAL = 0.2


def free_port() -> int:
    """Return debugpy's usual port, or any other if that is taken, as by another local job."""
    try:
        server = socket.create_server((LOOPBACK, _USUAL_PORT))
    except OSError:
        server = socket.create_server((LOOPBACK, 0))
    with server:
        return int(server.getsockname()[1])


@dataclass(frozen=True, kw_only=True)
class DebuggerStatus(Document):
    """Where a debugger listens on host 0's loopback, as its process tells all others."""

    port: int
    # The job's source folder, and some of the files in it by which to find a person's own copy.
    source: str
    files: list[str]
    # Whether the function is still held back for a client to attach.
    is_waiting: bool

    @classmethod
    def load(cls, scratch: Scratch) -> DebuggerStatus | None:
        return cls.from_json(scratch.debugger.read_bytes()) if scratch.debugger.exists() else None

    def save(self, scratch: Scratch) -> None:
        draft = scratch.debugger.with_suffix(".draft")
        draft.write_bytes(self.to_json())
        draft.replace(scratch.debugger)


def wait_for_debugger() -> None:
    """In rank 0, listen and wait for a client. The host's other ranks wait for rank 0."""
    scratch, ranks = Scratch.own(), Ranks.own()
    if ranks.rank == 0:
        _listen(scratch, scratch.read_instructions())
    elif ranks.host == 0:
        while (status := DebuggerStatus.load(scratch)) is None or status.is_waiting:
            time.sleep(_POLL_INTERVAL)


def _listen(scratch: Scratch, settings: CallSettings) -> None:
    sys.path.append(str(scratch.debugpy))
    # Only breakpoints in the standard library's frozen modules are lost, so the warning is noise.
    os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")
    import debugpy

    # A data loader's workers would each wait for a client of their own.
    debugpy.configure(subProcess=False)
    _, port = debugpy.listen((LOOPBACK, free_port()))
    with zipfile.ZipFile(scratch.source_zip) as archive:
        files = [name for name in archive.namelist() if name.endswith(".py")][:_LISTED_FILES]
    status = DebuggerStatus(port=port, source=str(scratch.source), files=files, is_waiting=True)
    status.save(scratch)
    print(
        f"Waiting up to {settings.debug_timeout / 60:g} min for a debugger. To attach one, run: "
        f"airflow kinetic jobs debug {settings.job_id}"
    )
    timeout = threading.Timer(settings.debug_timeout, lambda: debugpy.wait_for_client.cancel())
    timeout.start()
    debugpy.wait_for_client()
    timeout.cancel()
    if debugpy.is_client_connected():
        print("A debugger has attached.")
    else:
        print("No debugger has attached, so the job goes on. One can still attach.")
    replace(status, is_waiting=False).save(scratch)
