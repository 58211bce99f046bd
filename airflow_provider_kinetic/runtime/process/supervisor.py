"""Runs child processes, logs their output, passes SIGTERM on to them, and leaves none behind."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.runtime.process import descendants
from airflow_provider_kinetic.runtime.process.descendants import Process
from airflow_provider_kinetic.runtime.process.log import JobLog
from airflow_provider_kinetic.runtime.process.terminal import Terminal

_POLL_SECONDS = 0.2
# The same, once no child has output to wait for. One usually exits right after it closes its pipe.
_EXIT_POLL_SECONDS = 0.01
# The longest time to keep reading buffered output after the children have ended.
_DRAIN_SECONDS = 2.0
# Words in the command line of a worker that is started afresh instead of being forked.
_WORKER_MARKERS = (b"from multiprocessing.", b"joblib.externals.loky")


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


class Supervisor:
    """Runs one set of children at a time, and kills them at the job's deadline."""

    def __init__(self, log: JobLog, deadline: float | None) -> None:
        self.log = log
        # When the runner first received SIGTERM, as a Unix time.
        self.terminated_at: float | None = None
        # Called just before SIGTERM is passed on.
        self.before_sigterm: Callable[[], None] = lambda: None
        self._deadline = deadline
        self._must_kill = False
        self._termination: _Termination | None = None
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

    def kill(self) -> None:
        """Have every process killed at the supervisor's next look."""
        self._must_kill = True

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
            while not (self.timed_out or self._must_kill or self.log.is_broken):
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
            descendants.kill_own()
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
            self._termination = _Termination({child.process.pid for child in running})
            self.before_sigterm()
            # The children go first, so that none takes the end of a program for an error.
            for child in running:
                child.process.terminate()
            self._termination.signal_programs()
        self._termination.signal_orphaned_workers()

    def _is_in_grace_period(self) -> bool:
        """After SIGTERM and the children's end, return whether other processes still run."""
        return bool(self.terminated_at and descendants.descendants())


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


class _Termination:
    """Stops the processes that are running below ``children`` when this object is made.

    A program gets SIGTERM at once. A worker, such as a data loader's, gets it when its parent has
    ended, because the parent may need it to finish a step and save. A process that starts later
    gets none: a SIGTERM handler may have started it.
    """

    def __init__(self, children: Set[int]) -> None:
        running = [p for p in descendants.descendants() if p.pid not in children]
        self._workers = {each.pid: each.parent for each in running if _is_worker(each)}
        self._programs = [each.pid for each in running if each.pid not in self._workers]
        # Whether a program was told to stop, and so may not have finished its work.
        self.has_interrupted = False

    def signal_programs(self) -> None:
        while self._programs:
            self.has_interrupted |= descendants.send(self._programs.pop(), signal.SIGTERM)

    def signal_orphaned_workers(self) -> None:
        if not self._workers:
            return
        parents = {each.pid: each.parent for each in descendants.descendants()}
        for pid, parent in list(self._workers.items()):
            if parents.get(pid) == parent:
                continue
            del self._workers[pid]
            if pid in parents:
                descendants.send(pid, signal.SIGTERM)


def _is_worker(process: Process) -> bool:
    """Return whether a process is a fork of a parent that still runs, or a pool's worker."""
    if process.parent == os.getpid():
        return False
    own = descendants.read(process.pid, "cmdline")
    is_fork = own == descendants.read(process.parent, "cmdline")
    return is_fork or any(word in own for word in _WORKER_MARKERS)
