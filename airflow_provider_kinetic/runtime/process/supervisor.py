"""Running a child process with all that it prints going to the job's log."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.runtime.process import descendants
from airflow_provider_kinetic.runtime.process.log import JobLog
from airflow_provider_kinetic.runtime.process.terminal import Terminal

_TICK = 0.2
_DRAIN_SECONDS = 2.0


@dataclass(frozen=True)
class Exit:
    code: int
    last_lines: list[str]

    def __str__(self) -> str:
        if self.code >= 0:
            return f"exited with code {self.code}"
        return f"was killed by signal {-self.code} ({signal.strsignal(-self.code)})"


class Supervisor:
    """Runs one child at a time, passes SIGTERM on to it and ends it at the deadline."""

    def __init__(self, log: JobLog, deadline: float | None) -> None:
        self.log = log
        self.terminated_at: float | None = None
        self._deadline = deadline
        self._child: subprocess.Popen[bytes] | None = None
        descendants.adopt_orphans()

    @property
    def timed_out(self) -> bool:
        return self._deadline is not None and time.time() >= self._deadline

    @property
    def is_stopped(self) -> bool:
        return bool(self.terminated_at) or self.timed_out

    def terminate(self, *, pass_on: bool) -> None:
        self.terminated_at = self.terminated_at or time.time()
        if pass_on and self._child is not None:
            self._child.terminate()

    def run(
        self,
        command: Sequence[str | Path],
        env: Mapping[str, str],
        *,
        cwd: Path | None = None,
        pass_fds: Sequence[int] = (),
        overdue: Callable[[], bool] = lambda: False,
        wait_for_leftovers: Callable[[], bool] = lambda: False,
    ) -> Exit:
        """Run a command to its end, and then kill every process that it left.

        :param overdue: Says when to kill the command itself.
        :param wait_for_leftovers: Asked once it has ended; says whether to wait a moment more.
        """
        terminal = Terminal(self.log.mask)
        last_lines: deque[str] = deque(maxlen=40)

        def emit(lines: list[str]) -> None:
            self.log.write(lines)
            last_lines.extend(lines)

        with subprocess.Popen(
            command,
            env=env,
            cwd=cwd,
            pass_fds=pass_fds,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        ) as child:
            assert child.stdout is not None
            output = child.stdout.fileno()
            self._child = child
            if self.terminated_at:
                child.terminate()
            try:
                while not self.timed_out and not self.log.is_broken:
                    if child.poll() is None:
                        if overdue():
                            break
                    elif not wait_for_leftovers():
                        break
                    descendants.reap_orphans(but=child.pid)
                    if not select.select([output], [], [], _TICK)[0]:
                        emit(terminal.idle())
                    elif data := os.read(output, 1 << 16):
                        emit(terminal.feed(data))
                    elif child.poll() is None:
                        with suppress(subprocess.TimeoutExpired):
                            child.wait(_TICK)
                    else:
                        time.sleep(_TICK / 4)
            finally:
                self._child = None
                # Whatever the child left behind would hold the pipe, or the accelerator.
                descendants.kill_all(lambda: descendants.descendants(os.getpid()))
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
            drain_until = time.monotonic() + _DRAIN_SECONDS
            while time.monotonic() < drain_until and select.select([output], [], [], _TICK)[0]:
                if not (data := os.read(output, 1 << 20)):
                    break
                emit(terminal.feed(data))
            emit(terminal.close())
        return Exit(child.returncode, list(last_lines))
