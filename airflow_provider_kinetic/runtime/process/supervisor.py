"""Runs child processes, passes SIGTERM on to them, and leaves none behind."""

from __future__ import annotations

import os
import select
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.runtime.process import descendants
from airflow_provider_kinetic.runtime.process.child import Child, Command, ExitStatus
from airflow_provider_kinetic.runtime.process.log import JobLog
from airflow_provider_kinetic.runtime.process.termination import Termination

_POLL_SECONDS = 0.2
# The same, once no child has output to wait for. One usually exits right after it closes its pipe.
_EXIT_POLL_SECONDS = 0.01
# The longest time to keep reading buffered output after the children have ended.
_DRAIN_SECONDS = 2.0
# Seconds after SIGTERM that processes may outlive the children. The grace period of a pod or a
# local job usually ends sooner, with SIGKILL; this is for a SIGTERM that nothing follows.
ORPHAN_GRACE = 120.0


class Supervisor:
    """Runs one set of children at a time, and kills them at the job's deadline."""

    def __init__(self, log: JobLog, deadline: float | None) -> None:
        self.log = log
        # When the runner first received SIGTERM, as a Unix time.
        self.terminated_at: float | None = None
        # Called just before SIGTERM is passed on.
        self.before_sigterm: Callable[[], None] = lambda: None
        self._deadline = deadline
        self._termination: Termination | None = None
        descendants.adopt_orphans()

    @property
    def timed_out(self) -> bool:
        return self._deadline is not None and time.time() >= self._deadline

    @property
    def is_stopped(self) -> bool:
        """Whether the runner has received SIGTERM or the deadline has passed."""
        return bool(self.terminated_at) or self.timed_out

    def terminate(self) -> None:
        """Record that SIGTERM arrived. The children get it at the supervisor's next look."""
        self.terminated_at = self.terminated_at or time.time()

    def run(
        self,
        command: Sequence[str | Path],
        env: Mapping[str, str],
        *,
        cwd: Path | None = None,
        pass_fds: Sequence[int] = (),
    ) -> ExitStatus:
        """Run a command until it ends, and then kill every process that it left running."""
        return self.run_together([Command(command, env, cwd, pass_fds)])[0]

    def run_together(
        self,
        commands: Sequence[Command],
        *,
        overdue: Callable[[list[Child]], bool] = lambda _: False,
        wait_for_leftovers: Callable[[], bool] = lambda: False,
        holds_sigterm: Callable[[], bool] = lambda: False,
    ) -> list[ExitStatus]:
        """Like ``run``, for several commands at the same time.

        :param overdue: Polled while any command runs. Returns True to kill them all.
        :param wait_for_leftovers: Polled after all have ended. Returns True to keep waiting for the
            processes that they left running.
        :param holds_sigterm: Polled after SIGTERM. While it returns True, and a command still runs,
            no process gets the signal.
        """
        children: list[Child] = []
        self._termination = None
        try:
            for command in commands:
                children.append(Child(command, self.log))
            while not self.timed_out and not self.log.is_broken:
                running = [child for child in children if not child.has_ended()]
                if self.terminated_at and not (running and holds_sigterm()):
                    self._pass_sigterm_on(running)
                if running:
                    if overdue(children):
                        break
                elif not wait_for_leftovers() and not self._is_in_grace_period():
                    break
                descendants.reap_orphans(except_pids={child.process.pid for child in running})
                _read_output(children)
        finally:
            # Leftover processes would keep the pipes open or the accelerator in use.
            descendants.kill_all(lambda: descendants.descendants(os.getpid()))
            for child in children:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.process.pid, signal.SIGKILL)
        drain_until = time.monotonic() + _DRAIN_SECONDS
        while time.monotonic() < drain_until and any(child.has_output for child in children):
            if not _read_output(children):
                break
        was_interrupted = self._termination is not None and self._termination.has_interrupted
        return [child.close(was_interrupted=was_interrupted) for child in children]

    def _pass_sigterm_on(self, running: list[Child]) -> None:
        if self._termination is None:
            self._termination = Termination({child.process.pid for child in running})
            self.before_sigterm()
            # The children go first, so that none takes the end of a program for an error.
            for child in running:
                child.process.terminate()
            self._termination.signal_programs()
        self._termination.signal_orphaned_workers()

    def _is_in_grace_period(self) -> bool:
        """After SIGTERM and the children's end, return whether other processes still run."""
        if self.terminated_at is None or time.time() > self.terminated_at + ORPHAN_GRACE:
            return False
        return bool(descendants.descendants(os.getpid()))


def _read_output(children: list[Child]) -> bool:
    """Wait up to one poll interval for output, log it, and return whether there was any."""
    writing = [child for child in children if child.has_output]
    ready = select.select(writing, [], [], _POLL_SECONDS if writing else _EXIT_POLL_SECONDS)[0]
    for child in writing:
        if child in ready:
            child.read()
        else:
            child.idle()
    return bool(ready)
