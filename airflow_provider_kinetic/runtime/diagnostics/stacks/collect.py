"""Makes a host's Python processes dump their stacks. ``user.startup`` is the other side.

A process is first asked to dump while it holds the GIL, which is always safe. Only one that does
not answer, as it is in native code, gets the signal that dumps without the GIL.
"""

from __future__ import annotations

import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.runtime.contract.protocol import LOCAL_RANK_VARIABLE
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.diagnostics.stacks import frames
from airflow_provider_kinetic.runtime.diagnostics.survey import ProcessStacks
from airflow_provider_kinetic.runtime.process import descendants

MAX_PROCESSES = 256
# Seconds to wait for dumps: from all processes, and then from each of the rest.
_TIMEOUT = 0.7
_POLL_INTERVAL = 0.02


def all_processes(
    scratch: Scratch, first_rank: int | None, mask: Callable[[str], str]
) -> list[ProcessStacks]:
    """Return the stacks of the runner's descendants.

    :param first_rank: The rank of the host's first process, or None if it has only one.
    """
    running = descendants.descendants(os.getpid())[:MAX_PROCESSES]
    processes = [process for process in running if not process.is_debugger()]
    dumps = _dump(scratch, [process.pid for process in processes])
    found, below_function = [], set()
    for process in processes:  # Parents come first.
        threads = frames.parse(dumps.get(process.pid, ""), scratch, mask)
        is_child = process.parent in below_function or (
            process.parent == os.getpid() and process.group != process.pid
        )
        # A command's wrapper has only this package's frames, and its program takes its place.
        if threads or process.pid not in dumps or is_child:
            below_function.add(process.pid)
        if threads or process.pid not in dumps:
            rank = None if first_rank is None else first_rank + _local_rank(process.pid)
            found.append(
                ProcessStacks(rank=rank, is_child=is_child, program=process.name, threads=threads)
            )
    return found


def _dump(scratch: Scratch, pids: list[int]) -> dict[int, str]:
    """Return the text that each process dumps, if it does."""
    for stale in scratch.stack_dumps.glob("[0-9]*"):
        stale.unlink(missing_ok=True)
    files = {
        pid: scratch.stack_dumps / str(pid)
        for pid in pids
        if _has_open(pid, scratch.shared_stack_dump)
    }
    for pid in files:
        _signal(pid, signal.SIGWINCH)
    _wait_until(lambda: all(file.exists() for file in files.values()))
    dumps = {
        pid: file.read_text()
        if file.exists()
        else _dump_without_gil(pid, scratch.shared_stack_dump)
        for pid, file in files.items()
    }
    return {pid: dump for pid, dump in dumps.items() if dump}


def _dump_without_gil(pid: int, file: Path) -> str:
    """Return what ``faulthandler`` writes. Forks share the file, so one dumps at a time."""
    os.truncate(file, 0)
    _signal(_thread_that_can_run(pid), signal.SIGURG)
    sizes = [0]

    def is_complete() -> bool:
        sizes.append(file.stat().st_size)
        return sizes[-3:] == [sizes[-1]] * 3 and sizes[-1] > 0

    _wait_until(is_complete)
    return file.read_text(errors="replace")


def _has_open(pid: int, file: Path) -> bool:
    """Return whether the process still has the handlers' file, and so the handlers."""
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                # By name, as a stat of a file on a mount that hangs would hang too.
                if descriptor.readlink().parts[-2:] == file.parts[-2:]:
                    return True
    return False


def _thread_that_can_run(pid: int) -> int:
    """Return a thread to signal. One that waits for a disk or a mount handles no signal."""
    with suppress(OSError):
        for stat in sorted(
            Path(f"/proc/{pid}/task").glob("*/stat"), key=lambda p: int(p.parts[-2])
        ):
            if not stat.read_bytes().rpartition(b") ")[2].startswith(b"D"):
                return int(stat.parent.name)
    return pid


def _local_rank(pid: int) -> int:
    with suppress(OSError):
        environ = Path(f"/proc/{pid}/environ").read_bytes()
        if match := re.search(rf"{LOCAL_RANK_VARIABLE}=(\d+)".encode(), environ):
            return int(match[1])
    return 0


def _signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _TIMEOUT
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)
