"""Runs a child process and sends its stdout and stderr to the job's log."""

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
from airflow_provider_kinetic.runtime.process.termination import Termination

_POLL_SECONDS = 0.2
# The longest time to keep reading buffered output after the child has ended.
_DRAIN_SECONDS = 2.0
# Seconds after SIGTERM that processes may outlive the child. The grace period of a pod or a local
# job usually ends sooner, with SIGKILL; this is for a SIGTERM that nothing follows.
ORPHAN_GRACE = 120.0


@dataclass(frozen=True)
class ExitStatus:
    """A child's exit code, negative if a signal killed it, and its last lines of output."""

    code: int
    last_lines: list[str]
    # Whether SIGTERM went to a program that the child had started.
    was_interrupted: bool = False

    def __str__(self) -> str:
        if self.code >= 0:
            return f"exited with code {self.code}"
        return f"was killed by signal {-self.code} ({signal.strsignal(-self.code)})"


class Supervisor:
    """Runs one child at a time, passes SIGTERM on, and kills it at the job's deadline."""

    def __init__(self, log: JobLog, deadline: float | None) -> None:
        self.log = log
        # When the runner first received SIGTERM, as a Unix time.
        self.terminated_at: float | None = None
        self._deadline = deadline
        self._child: subprocess.Popen[bytes] | None = None
        self._termination: Termination | None = None
        descendants.adopt_orphans()

    @property
    def timed_out(self) -> bool:
        return self._deadline is not None and time.time() >= self._deadline

    @property
    def is_stopped(self) -> bool:
        """Whether the runner has received SIGTERM or the deadline has passed."""
        return bool(self.terminated_at) or self.timed_out

    def terminate(self, *, forward: bool) -> None:
        """Record that SIGTERM arrived, and pass it to the child and the processes below it.

        :param forward: If false, the child gets none, and the others get it once the child ends.
        """
        self.terminated_at = self.terminated_at or time.time()
        if forward and self._child is not None:
            self._forward_sigterm(self._child)

    def _forward_sigterm(self, child: subprocess.Popen[bytes]) -> None:
        self._termination = self._termination or Termination(child.pid)
        # The child goes first, so that it does not take the end of a program for an error.
        child.terminate()
        self._termination.signal_programs()

    def _is_in_grace_period(self, child: subprocess.Popen[bytes]) -> bool:
        """After SIGTERM and the child's end, return whether other processes are still stopping."""
        if self.terminated_at is None:
            return False
        self._forward_sigterm(child)
        is_over = time.time() > self.terminated_at + ORPHAN_GRACE
        return not is_over and bool(descendants.descendants(os.getpid()))

    def run(
        self,
        command: Sequence[str | Path],
        env: Mapping[str, str],
        *,
        cwd: Path | None = None,
        pass_fds: Sequence[int] = (),
        overdue: Callable[[], bool] = lambda: False,
        wait_for_leftovers: Callable[[], bool] = lambda: False,
    ) -> ExitStatus:
        """Run a command until it ends, and then kill every process that it left running.

        :param overdue: Polled while the command runs. Returns True to kill the command.
        :param wait_for_leftovers: Polled after the command has ended. Returns True to keep waiting
            for the processes that it left running.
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
            self._termination, self._child = None, child
            if self.terminated_at:
                self._forward_sigterm(child)
            try:
                while not self.timed_out and not self.log.is_broken:
                    if child.poll() is None:
                        if overdue():
                            break
                    elif not wait_for_leftovers() and not self._is_in_grace_period(child):
                        break
                    if self._termination:
                        self._termination.signal_orphaned_workers()
                    descendants.reap_orphans(except_pid=child.pid)
                    if not _wait_for_output(output):
                        emit(terminal.idle())
                    elif data := os.read(output, 1 << 16):
                        emit(terminal.feed(data))
                    elif child.poll() is None:  # The pipe is closed, but the child still runs.
                        with suppress(subprocess.TimeoutExpired):
                            child.wait(_POLL_SECONDS)
                    else:
                        time.sleep(_POLL_SECONDS / 4)
            finally:
                self._child = None
                # Leftover processes would keep the pipe open or the accelerator in use.
                descendants.kill_all(lambda: descendants.descendants(os.getpid()))
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
            drain_until = time.monotonic() + _DRAIN_SECONDS
            while time.monotonic() < drain_until and _wait_for_output(output):
                if not (data := os.read(output, 1 << 20)):
                    break
                emit(terminal.feed(data))
            emit(terminal.close())
        was_interrupted = self._termination is not None and self._termination.has_interrupted
        return ExitStatus(child.returncode, list(last_lines), was_interrupted)


def _wait_for_output(pipe: int) -> bool:
    """Wait up to one poll interval, and return whether the pipe has data or is closed."""
    return bool(select.select([pipe], [], [], _POLL_SECONDS)[0])
