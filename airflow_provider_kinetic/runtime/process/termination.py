"""Passes SIGTERM on to the processes that supervised children have started, once to each."""

from __future__ import annotations

import os
import signal
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.runtime.process import descendants
from airflow_provider_kinetic.runtime.process.descendants import Process

# Words in the command line of a worker that is started afresh instead of being forked.
_WORKER_MARKERS = (b"from multiprocessing.", b"joblib.externals.loky")


class Termination:
    """Stops the processes that are running below ``children`` when this object is made.

    A program gets SIGTERM at once. A worker, such as a data loader's, gets it when its parent has
    ended, because the parent may need it to finish a step and save. A process that starts later
    gets none: a SIGTERM handler may have started it.
    """

    def __init__(self, children: Set[int]) -> None:
        running = [p for p in descendants.descendants(os.getpid()) if p.pid not in children]
        self._workers = {each.pid: each.parent for each in running if _is_worker(each)}
        self._programs = [each.pid for each in running if each.pid not in self._workers]
        # Whether a program was told to stop, and so may not have finished its work.
        self.has_interrupted = False

    def signal_programs(self) -> None:
        while self._programs:
            self.has_interrupted |= _terminate(self._programs.pop())

    def signal_orphaned_workers(self) -> None:
        if not self._workers:
            return
        parents = {each.pid: each.parent for each in descendants.descendants(os.getpid())}
        for pid, parent in list(self._workers.items()):
            if parents.get(pid) == parent:
                continue
            del self._workers[pid]
            if pid in parents:
                _terminate(pid)


def _is_worker(process: Process) -> bool:
    """Return whether a process is a fork of a parent that still runs, or a pool's worker."""
    if process.parent == os.getpid():
        return False
    own = _command_line(process.pid)
    return own == _command_line(process.parent) or any(word in own for word in _WORKER_MARKERS)


def _command_line(pid: int) -> bytes:
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""


def _terminate(pid: int) -> bool:
    """Send SIGTERM, and return whether the process got it."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGTERM)
        return True
    return False
