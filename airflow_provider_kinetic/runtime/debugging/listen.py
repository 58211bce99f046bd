"""Runs in a user process of a job with ``debug=True``, and holds it until a debugger attaches."""

from __future__ import annotations

import os
import sys
import threading
import time
import zipfile
from dataclasses import replace

from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.contract.scratch import DebugSettings, Scratch
from airflow_provider_kinetic.runtime.debugging.status import LOOPBACK, DebuggerStatus, free_port

_LISTED_FILES = 50
_POLL_INTERVAL = 0.2


def wait_for_debugger() -> None:
    """In rank 0, listen and wait for a client. The host's other ranks wait for rank 0."""
    scratch, ranks = Scratch.own(), Ranks.own()
    settings = scratch.read_instructions().debug
    assert settings is not None
    if ranks.rank == 0:
        _listen(scratch, settings)
    elif ranks.host == 0:
        while (status := DebuggerStatus.load(scratch)) is None or status.is_waiting:
            time.sleep(_POLL_INTERVAL)


def _listen(scratch: Scratch, settings: DebugSettings) -> None:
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
        f"Waiting up to {settings.timeout / 60:g} min for a debugger. To attach one, run: "
        f"airflow kinetic jobs debug {settings.job_id}"
    )
    timeout = threading.Timer(settings.timeout, lambda: debugpy.wait_for_client.cancel())
    timeout.start()
    debugpy.wait_for_client()
    timeout.cancel()
    if debugpy.is_client_connected():
        print("A debugger has attached.")
    else:
        print("No debugger has attached, so the job goes on. One can still attach.")
    replace(status, is_waiting=False).save(scratch)
