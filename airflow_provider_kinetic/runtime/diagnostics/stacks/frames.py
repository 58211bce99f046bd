"""Reads ``faulthandler``'s text, and keeps the threads and calls that are of use to a person."""

from __future__ import annotations

import linecache
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.diagnostics.survey import Frame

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


def parse(dump: str, scratch: Scratch, mask: Callable[[str], str]) -> list[list[Frame]]:
    """Return the stack of each thread that is at work, with the main thread's first."""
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
