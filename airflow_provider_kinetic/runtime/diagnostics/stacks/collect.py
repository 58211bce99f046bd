"""Makes a host's Python processes dump their stacks. ``user.startup`` is the other side.

A process is first asked to dump while it holds the GIL, which is always safe. Only one that does
not answer, as it is in native code, gets a signal that dumps without the GIL.
"""

from __future__ import annotations

import linecache
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from airflow_provider_kinetic.runtime.contract.protocol import LOCAL_RANK_VARIABLE
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.diagnostics.survey import Frame, ProcessStacks
from airflow_provider_kinetic.runtime.process import descendants

MAX_PROCESSES = 256
# Seconds to wait for dumps: from all processes, and then from each of the rest.
_TIMEOUT = 0.7
_POLL_INTERVAL = 0.02
# Seconds for which a thread must not have run to count as asleep.
_SLEEP_CHECK = 0.1
_FRAME = re.compile(r'^  File "(.*)", line (\d+|\?\?\?) in (.*)$', re.MULTILINE)
# What comes before the name by which a library's file is known.
_LIBRARY_FOLDER = re.compile(r".*(/(site|dist)-packages|/lib(64)?/python3[.\dt]*|bootstrap\.zip)/")
_PACKAGE = "airflow_provider_kinetic/"
# The calls that only start a function, a thread or a process, and the ones above them.
_STARTERS = {
    (f"{_PACKAGE}runtime/user/main.py", "_unpickle_and_call"),
    ("threading.py", "_bootstrap_inner"),
    ("threading.py", "run"),
    ("concurrent/futures/thread.py", "_worker"),
    ("concurrent/futures/thread.py", "run"),
    ("multiprocessing/process.py", "_bootstrap"),
    ("multiprocessing/process.py", "run"),
    ("multiprocessing/resource_tracker.py", "main"),
    ("multiprocessing/forkserver.py", "main"),
}
_MAX_TEXT_LENGTH = 160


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
        threads = _parse(dumps.get(process.pid, ""), scratch, mask)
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
        descendants.send(pid, signal.SIGWINCH)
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
    if not (request := _safe_signal(pid)):
        return ""
    os.truncate(file, 0)
    descendants.send(*request)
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


def _threads(pid: int) -> dict[int, tuple[bytes, list[bytes]]]:
    """Return the state of each thread, and how often it has left a core."""
    threads = {}
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            status = descendants.read(pid, f"task/{task.name}/status")
            if state := re.search(rb"(?m)^State:\s*(\w)", status):
                threads[int(task.name)] = state[1], re.findall(rb"ctxt_switches:\s*(\d+)", status)
    return threads


def _safe_signal(pid: int) -> tuple[int, int] | None:
    """Return a thread and a signal that dump as many stacks as can be read without the GIL.

    CPython can crash on the frames of a thread that is running Python. The main thread is not,
    or it would have answered. Any other may be, unless it sleeps.
    """
    before = _threads(pid)
    time.sleep(_SLEEP_CHECK)
    after = _threads(pid)
    others_sleep = all(
        now == before.get(thread) and now[0] != b"R"
        for thread, now in after.items()
        if thread != pid
    )
    # One that waits for a disk or a mount handles no signal.
    can_run = [thread for thread, (state, _) in after.items() if state != b"D"]
    if others_sleep and can_run:
        return pid if pid in can_run else can_run[0], signal.SIGURG
    # This one would end a process that has dropped its handler.
    main_thread_signal = signal.SIGRTMAX - 1
    if pid in can_run and _handles(pid, main_thread_signal):
        return pid, main_thread_signal
    return None


def _handles(pid: int, signal_number: int) -> bool:
    """Return whether the process has a handler for the signal."""
    mask = re.search(rb"SigCgt:\s*(\w+)", descendants.read(pid, "status"))
    return mask is not None and bool(int(mask[1], 16) & 1 << (signal_number - 1))


def _local_rank(pid: int) -> int:
    match = re.search(rf"{LOCAL_RANK_VARIABLE}=(\d+)".encode(), descendants.read(pid, "environ"))
    return int(match[1]) if match else 0


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _TIMEOUT
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL)


def _parse(dump: str, scratch: Scratch, mask: Callable[[str], str]) -> list[list[Frame]]:
    """Return each working thread's stack in ``faulthandler``'s text, the main thread's first."""
    threads = []
    # Threads are dumped from the newest to the oldest.
    for block in reversed(dump.split("\n\n")):
        stack: list[Frame] = []
        for file, line, function in _FRAME.findall(block):
            number = int(line) if line.isdigit() else 0
            frame = _frame(_unescape(file), number, _unescape(function), scratch, mask)
            if (frame.file, frame.function) in _STARTERS:
                break
            if "/debugpy/" in file:  # It is at a breakpoint, or one of the debugger's threads.
                stack = []
            elif frame.file != "sitecustomize.py":  # The handler that made the dump.
                stack.append(frame)
        if stack and not stack[-1].file.startswith(_PACKAGE):
            threads.append(stack)
    return threads


def _frame(
    file: str, line: int, function: str, scratch: Scratch, mask: Callable[[str], str]
) -> Frame:
    name = _LIBRARY_FOLDER.sub("", file.removeprefix(f"{scratch.packages}/"))
    if name != file or file.startswith("<"):
        return Frame(name, line, function)
    if shipped := _shipped_name(file, scratch.source):
        name, file = shipped, str(scratch.source / shipped)
    text = mask(linecache.getline(file, line).strip())[:_MAX_TEXT_LENGTH]
    return Frame(name, line, function, is_users=True, text=text)


def _shipped_name(file: str, source: Path) -> str | None:
    """Return a file's path in the source folder. The DAG file's code has the worker's path."""
    parts = PurePosixPath(file.lstrip("/")).parts
    endings = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((ending for ending in endings if (source / ending).is_file()), None)


def _unescape(text: str) -> str:
    """Return a name whose characters beyond ASCII are written as escapes."""
    escape = r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})"
    return re.sub(escape, lambda match: chr(int(match[0][2:], 16)), text)
