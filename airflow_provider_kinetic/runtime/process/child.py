"""One supervised child process, whose output goes to the job's log."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.runtime.process.log import JobLog
from airflow_provider_kinetic.runtime.process.terminal import Terminal


@dataclass(frozen=True)
class Command:
    """A program to run, with its environment and the text to put before each line of its output."""

    args: Sequence[str | Path]
    env: Mapping[str, str]
    cwd: Path | None = None
    pass_fds: Sequence[int] = ()
    prefix: str = ""
    # Called whenever the program has written something, with the masked lines that it completed.
    on_output: Callable[[list[str]], None] = lambda _: None


@dataclass(frozen=True)
class ExitStatus:
    """A child's exit code, negative if a signal killed it, and its last lines of output."""

    code: int
    last_lines: list[str]
    # When it ended by itself, as a Unix time. None if the supervisor killed it.
    ended_at: float | None = None
    # Whether SIGTERM went to a program that the child had started.
    was_interrupted: bool = False

    def __str__(self) -> str:
        if self.code >= 0:
            return f"exited with code {self.code}"
        return f"was killed by signal {-self.code} ({signal.strsignal(-self.code)})"


class Child:
    """A running command, in a process group of its own. ``select`` takes it for its output."""

    def __init__(self, command: Command, log: JobLog) -> None:
        self.process = subprocess.Popen(
            command.args,
            env=command.env,
            cwd=command.cwd,
            pass_fds=command.pass_fds,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        self.ended_at: float | None = None
        self.has_output = True
        self._prefix = command.prefix
        self._on_output = command.on_output
        self._log = log
        self._terminal = Terminal(log.mask)
        self._last_lines: deque[str] = deque(maxlen=40)

    def fileno(self) -> int:
        assert self.process.stdout is not None
        return self.process.stdout.fileno()

    def has_ended(self) -> bool:
        if self.ended_at is None and self.process.poll() is not None:
            self.ended_at = time.time()
        return self.ended_at is not None

    def read(self) -> None:
        """Log the output that is ready. This blocks if there is none."""
        data = os.read(self.fileno(), 1 << 16)
        self.has_output = bool(data)
        lines = self._terminal.feed(data)
        self._emit(lines)
        self._on_output(lines)

    def idle(self) -> None:
        """Log what has become due without new output, such as a progress bar's frame."""
        self._emit(self._terminal.idle())

    def close(self, *, was_interrupted: bool) -> ExitStatus:
        """Log the rest of the output of a child that has ended, and return how it did."""
        self._emit(self._terminal.close())
        with self.process:
            code = self.process.wait()
        return ExitStatus(code, list(self._last_lines), self.ended_at, was_interrupted)

    def _emit(self, lines: list[str]) -> None:
        self._log.write([self._prefix + line for line in lines] if self._prefix else lines)
        self._last_lines.extend(lines)
