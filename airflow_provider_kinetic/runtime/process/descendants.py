"""Finding the processes that a job started, whatever session they are in. It needs Linux."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36


class Process(NamedTuple):
    """A process as ``/proc`` shows it."""

    pid: int
    name: str
    parent: int
    group: int
    is_zombie: bool

    def __str__(self) -> str:
        # Not its arguments, which may hold a secret.
        return f"{self.name} (pid {self.pid})"


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent ends, so that none gets away."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def descendants(runner: int) -> list[Process]:
    """Return a runner's live descendants. Those in its own group belong to its libraries."""
    processes = {process.pid: process for process in _all_processes()}
    if runner not in processes:
        return []
    children = defaultdict(list)
    for process in processes.values():
        if process.group != processes[runner].group:
            children[process.parent].append(process)
    found = list(children[runner])
    for process in found:
        found += children[process.pid]
    return [process for process in found if not process.is_zombie]


def started_with(variable: str, value: str) -> list[Process]:
    """Return the processes that inherited a variable, for when their runner is gone."""
    found, wanted = [], os.fsencode(f"{variable}={value}")
    for process in _all_processes():
        with suppress(OSError):
            if wanted in Path(f"/proc/{process.pid}/environ").read_bytes().split(b"\0"):
                found.append(process)
    return found


def kill_all(find: Callable[[], list[Process]]) -> None:
    # Again and again, as one may start another before it is killed.
    killed: set[int] = set()
    while fresh := {process.pid for process in find()} - killed:
        for pid in fresh:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        killed |= fresh


def reap_orphans(but: int) -> None:
    """Collect the adopted processes that have ended, or they would stay as zombies."""
    if sys.platform != "linux":
        return
    with suppress(ChildProcessError, ProcessLookupError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid == but or os.getpgid(ended.si_pid) == os.getpgrp():
                return
            os.waitpid(ended.si_pid, 0)


def _all_processes() -> list[Process]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):  # It has just ended.
            head, _, rest = (folder / "stat").read_text(errors="replace").rpartition(") ")
            state, parent, group = rest.split()[:3]
            name = head.partition(" (")[2]
            found.append(Process(int(folder.name), name, int(parent), int(group), state == "Z"))
    return found


def may_write_through_memory(folder: Path) -> bool:
    """Say whether a process has a file of the folder mapped, as ``numpy.memmap`` does."""
    if sys.platform != "linux":
        return True
    wanted = os.fsencode(f" {folder.resolve()}/")
    for pid in (os.getpid(), *(process.pid for process in descendants(os.getpid()))):
        with suppress(OSError):
            for line in Path(f"/proc/{pid}/maps").read_bytes().split(b"\n"):
                if wanted in line and line.split()[1] == b"rw-s":
                    return True
    return False
