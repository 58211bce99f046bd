"""Finds, kills and reaps the processes that a job started, even those in another session.

This relies on ``/proc`` and ``prctl``, so it finds nothing on systems other than Linux.
"""

from __future__ import annotations

import ctypes
import io
import os
import signal
import stat
import sys
from collections import defaultdict
from collections.abc import Callable, Set
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PR_SET_CHILD_SUBREAPER = 36


class Process(NamedTuple):
    """A process, as read from ``/proc/PID/stat``."""

    pid: int
    name: str
    parent: int
    group: int
    is_zombie: bool
    # Its CPU time in clock ticks, with that of the children that it has waited for.
    cpu_ticks: int
    resident_pages: int

    def is_debugger(self) -> bool:
        """Return whether this is debugpy's adapter, which lives as long as its client."""
        return b"/debugpy/adapter\0" in read(self.pid, "cmdline")

    def __str__(self) -> str:
        # The command line is left out, because it may contain a secret.
        return f"{self.name} (pid {self.pid})"


def read(pid: int, name: str) -> bytes:
    """Return one of a process's files in ``/proc``, or nothing if it cannot be read."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""


def send(pid: int, signal_number: int) -> bool:
    """Send a signal, and return whether the process got it."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal_number)
        return True
    return False


def adopt_orphans() -> None:
    """Make this process a subreaper, so that orphaned descendants become its children."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def descendants(runner: int | None = None) -> list[Process]:
    """Return the live descendants of the runner with this pid, by default this process.

    Processes in the runner's own process group are left out, as its libraries started them.
    """
    runner = os.getpid() if runner is None else runner
    processes = {process.pid: process for process in _all_processes()}
    if runner not in processes:
        return []
    children = defaultdict(list)
    for process in processes.values():
        if process.group != processes[runner].group:
            children[process.parent].append(process)
    subtree = list(children[runner])
    for process in subtree:  # Breadth first: the list grows during the loop.
        subtree += children[process.pid]
    return [process for process in subtree if not process.is_zombie]


def find_by_env(variable: str, value: str) -> list[Process]:
    """Return the processes that were started with ``variable=value`` in their environment.

    This finds a job's processes after its runner has died.
    """
    assignment = os.fsencode(f"{variable}={value}")
    return [p for p in _all_processes() if assignment in read(p.pid, "environ").split(b"\0")]


def kill_all(find: Callable[[], list[Process]], signal_number: int = signal.SIGKILL) -> set[int]:
    """Kill or stop every process that ``find`` returns, and return their ids."""
    # Repeat until no new process appears, because one may fork before it is killed.
    killed: set[int] = set()
    while new_pids := {process.pid for process in find()} - killed:
        for pid in new_pids:
            send(pid, signal_number)
        killed |= new_pids
    return killed


def kill_own(signal_number: int = signal.SIGKILL) -> set[int]:
    """Kill or stop this process's descendants, and return their ids."""
    return kill_all(descendants, signal_number)


def reap_orphans(except_pids: Set[int]) -> None:
    """Reap adopted processes that have exited, so that they do not remain as zombies.

    It stops at ``except_pids`` or a process of the runner's own group, which other code waits for.
    """
    if sys.platform != "linux":
        return
    with suppress(ChildProcessError, ProcessLookupError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in except_pids or os.getpgid(ended.si_pid) == os.getpgrp():
                return
            os.waitpid(ended.si_pid, 0)


def _all_processes() -> list[Process]:
    processes = []
    try:
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]  # noqa: PTH208
    except OSError:
        return []
    for pid in pids:
        # The process may have exited since it was listed. pathlib would take thrice the time.
        with suppress(OSError, ValueError), io.FileIO(f"/proc/{pid}/stat") as file:
            head, _, rest = file.readall().decode(errors="replace").rpartition(") ")
            state, parent, group, *fields = rest.split(maxsplit=22)
            name = head.partition(" (")[2]
            used = sum(map(int, fields[8:12])), int(fields[18])
            processes.append(Process(pid, name, int(parent), int(group), state == "Z", *used))
    return processes


def may_write_through_memory(*folders: Path) -> bool:
    """Return whether this process or a descendant may write to the folders through ``mmap``.

    That is, whether a file in one has a shared writable mapping, as with ``numpy.memmap``. Only
    Linux can tell, so the answer is True on other systems.
    """
    if sys.platform != "linux":
        return True
    prefixes = [os.fsencode(f" {folder.resolve()}/") for folder in folders]
    for pid in (os.getpid(), *(process.pid for process in descendants())):
        for line in read(pid, "maps").split(b"\n"):
            if b" rw-s " in line and any(prefix in line for prefix in prefixes):
                return True
    return False


def files_that_sigterm_cuts_short() -> set[Path]:
    """Return the files that are open for writing in descendants which have no SIGTERM handler."""
    files = set()
    for process in descendants():
        with suppress(OSError):  # The process has exited.
            status = Path(f"/proc/{process.pid}/status").read_text(errors="replace")
            caught = int(status.rpartition("SigCgt:")[2].split()[0], 16)
            if caught >> (signal.SIGTERM - 1) & 1:
                continue
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(OSError):
                    if link.lstat().st_mode & stat.S_IWUSR:  # The link has the mode of access.
                        files.add(link.readlink())
    return files
