"""Runs a host's user processes, and works out its result from their reports and exit codes."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import fields, replace
from typing import TYPE_CHECKING

from airflow_provider_kinetic.runtime.contract import failure_causes, left_behind
from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.contract.protocol import (
    OWN_PACKAGES_VARIABLE,
    SHARDS_VARIABLE,
    CallSettings,
    Cause,
    Failure,
    Launch,
    Result,
)
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.scratch import (
    Instructions,
    LocalInputs,
    ProcessFiles,
    Scratch,
)
from airflow_provider_kinetic.runtime.diagnostics.stall_watch import StallWatch
from airflow_provider_kinetic.runtime.diagnostics.this_host import ThisHost
from airflow_provider_kinetic.runtime.diagnostics.usage_monitor import UsageMonitor
from airflow_provider_kinetic.runtime.install.environments import Environment
from airflow_provider_kinetic.runtime.process import cgroup, descendants
from airflow_provider_kinetic.runtime.process.supervisor import (
    Child,
    Command,
    ExitStatus,
    Supervisor,
)
from airflow_provider_kinetic.runtime.runner import process_env

if TYPE_CHECKING:  # Most jobs have no shards.
    from airflow_provider_kinetic.runtime.shards.dispatcher import Dispatcher

# Seconds that threads may keep the user process alive after the function raised. After a normal
# return there is no limit, as in Python.
FAILURE_GRACE = 120.0
# The same limit for a job with several processes. It is short because the others must be stopped
# soon, and JAX's exit handler would wait for them.
GROUP_FAILURE_GRACE = 2.0
# Leftover processes are killed once no saved file has changed for this many seconds.
QUIET_TIMEOUT = 5.0
# They are killed after this many seconds even if files are still changing.
WRITING_TIMEOUT = 120.0
# Seconds before the wait is logged. Processes such as multiprocessing's resource tracker exit
# sooner, and are not worth logging.
_ANNOUNCE_AFTER = 1.0
# Seconds between scans of the files.
_CHECK_INTERVAL = 0.5
# The line that ends a Python traceback, perhaps after the rank that PyTorch puts before it.
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?(?:\w+\.)*(\w*(?:Error|Exception)(?:: .*)?)")
# Shells report a child that a signal killed with codes above this.
_SIGNAL_CODES = 128


class UserProcesses:
    """The processes that call the task's function on one host."""

    def __init__(
        self, host: ThisHost, supervisor: Supervisor, usage: UsageMonitor, stalls: StallWatch
    ) -> None:
        self._usage = usage
        self._stalls = stalls
        # Set if the processes were killed because the job had stalled.
        self._stall: Failure | None = None
        self._launch = launch = host.launch
        self._scratch = scratch = host.scratch
        self._supervisor = supervisor
        self._dispatcher: Dispatcher | None = None
        rank, local_ranks = launch.rank_of(host.number), range(launch.processes)
        self._ranks = [Ranks(rank, launch.hosts, n, launch.processes) for n in local_ranks]
        self._files = [scratch.process(local) for local in local_ranks]
        self._reports: dict[int, Result] = {}
        self._leftovers = _Leftovers(scratch, supervisor.log.info)
        self._has_leftovers = False
        self._oom_kills_before = 0

    @property
    def have_returned(self) -> bool:
        """Whether the function has returned in every process."""
        return all(files.returned.exists() for files in self._files)

    @property
    def have_given_up(self) -> bool:
        """Whether all failed by their own choice or succeeded, so that none was cut short."""
        return any(self._has_given_up(local) for local in range(len(self._files))) and all(
            self._has_given_up(local) or self._has_succeeded(local)
            for local in range(len(self._files))
        )

    def run(
        self, environment: Environment, inputs: LocalInputs, dispatcher: Dispatcher | None = None
    ) -> Result:
        """Run the function, and return this host's result.

        :param dispatcher: Gives the processes their shards. They start again if one ends them.
        """
        launch, scratch, self._dispatcher = self._launch, self._scratch, dispatcher
        # The write end stays open until the runner exits, which a user process detects as EOF.
        lifeline, _write_end = os.pipe()
        settings = {field.name: getattr(launch, field.name) for field in fields(CallSettings)}
        instructions = Instructions(**settings, inputs=inputs, lifeline=lifeline)
        scratch.instructions.write_bytes(instructions.to_json())
        self._stalls.start()
        with suppress(Exception):
            self._usage.start()
        try:
            results = self._run_once(environment, lifeline)
            while self._starts_again(results):
                self._supervisor.log.info("Starting the function again, for the other shards")
                results = self._run_once(environment, lifeline)
        finally:
            self._usage.stop()
            self._stalls.stop()
        if self._stall:
            return Result(failure=self._stall, ended_at=time.time())
        if self._supervisor.log.is_broken:
            return Result(failure=Failure.disk_full(scratch.root))
        if any(result.failure for result in results):
            return self._first_failure(results)
        return results[0]

    def _run_once(self, environment: Environment, lifeline: int) -> list[Result]:
        for files in self._files:
            shutil.rmtree(files.folder, ignore_errors=True)
            files.folder.mkdir(parents=True)
        self._reports, self._stall = {}, None
        self._stalls.reset()
        self._oom_kills_before = cgroup.oom_kills()
        sockets = self._dispatcher.connect() if self._dispatcher else []
        statuses = self._supervisor.run_together(
            [self._command(ranks, environment, lifeline, sockets) for ranks in self._ranks],
            overdue=self._is_overdue,
            wait_for_leftovers=self._wait_for_leftovers,
            # A function that polls preempted() gets the grace period to commit.
            holds_sigterm=lambda: all(files.polls_preemption.exists() for files in self._files),
        )
        return [self._result(local, status) for local, status in enumerate(statuses)]

    def _starts_again(self, results: list[Result]) -> bool:
        if self._dispatcher is None:
            return False
        is_over = self._supervisor.is_stopped or self._supervisor.log.is_broken
        failures = [None if is_over else self._stall or result.failure for result in results]
        return self._dispatcher.disconnect(failures) and not is_over

    def _command(
        self, ranks: Ranks, environment: Environment, lifeline: int, sockets: list[int]
    ) -> Command:
        bootstrap, own_socket = sys.path[0], sockets[ranks.local_rank :][:1]
        env = process_env.of_process(self._launch, ranks)
        if own_socket:
            env[SHARDS_VARIABLE] = str(*own_socket)
        return Command(
            [environment.python, bootstrap, "call"],
            process_env.with_packages(env, environment, bootstrap),
            cwd=self._scratch.work,
            pass_fds=[lifeline, *own_socket],
            prefix=f"[rank {ranks.rank}] " if ranks.per_host > 1 else "",
            on_output=self._on_output,
        )

    def _on_output(self, lines: list[str]) -> None:
        self._stalls.note_output()
        self._usage.read_output(lines)

    def _report(self, local: int) -> Result | None:
        file = self._files[local].report
        if local not in self._reports and file.exists():
            self._reports[local] = Result.from_json(file.read_bytes())
        return self._reports.get(local)

    def _has_succeeded(self, local: int) -> bool:
        report = self._report(local)
        return report is not None and report.failure is None

    def _has_given_up(self, local: int) -> bool:
        report = self._report(local)
        # A command's program writes no report, and one that a signal ended did not choose to fail.
        code = _command_exit_code(self._files[local]) or 0
        return bool(report and report.failure) or 0 < code < _SIGNAL_CODES

    def _is_overdue(self, children: list[Child]) -> bool:
        """Return whether the job has stalled, or has failed and had its time to end."""
        if self._dispatcher and self._dispatcher.must_kill:
            return True
        reports = [self._report(local) for local in range(len(children))]
        ended_at = [
            report.ended_at if report else child.ended_at
            for report, child in zip(reports, children, strict=True)
        ]
        failed_at = [
            at for local, at in enumerate(ended_at) if at and not self._has_succeeded(local)
        ]
        if not failed_at:
            self._stall = self._stalls.failure
            return self._stall is not None
        is_alone = self._ranks[0].world_size == 1
        # At a preemption one rank may stop while another still saves.
        is_saving = None in ended_at and self._scratch.preempted.exists()
        grace = FAILURE_GRACE if is_alone or is_saving else GROUP_FAILURE_GRACE
        return time.time() - min(failed_at) > grace

    def _wait_for_leftovers(self) -> bool:
        is_stopped = self._supervisor.is_stopped
        # If the job is stopped during this wait, it does not succeed: a file may be half-written.
        if self._has_leftovers and is_stopped:
            return False
        have_succeeded = all(map(self._has_succeeded, range(len(self._files))))
        self._has_leftovers = have_succeeded and self._leftovers.keep_waiting()
        return self._has_leftovers and not is_stopped

    def _result(self, local: int, status: ExitStatus) -> Result:
        """Return the result of a process that has ended."""
        files, report = self._files[local], self._report(local)
        is_cut_short = self._has_leftovers or status.was_interrupted
        is_finished = not is_cut_short and (status.code == 0 or files.threads_joined.exists())
        if report and is_finished and not report.failure and files.background_failure.exists():
            failure = Result.from_json(files.background_failure.read_bytes()).failure
            return Result(failure=failure, ended_at=report.ended_at)
        if report and (is_finished or report.failure):
            return report
        ended_at = status.ended_at if status.ended_at and not report else time.time()
        return Result(failure=self._explain(local, status), ended_at=ended_at)

    def _explain(self, local: int, status: ExitStatus) -> Failure:
        """Return why a process ended without reporting a failure."""
        if cgroup.oom_kills() > self._oom_kills_before:
            return Failure.out_of_memory(cgroup.describe_limit())
        if self._scratch.is_disk_full():
            return Failure.disk_full(self._scratch.root)
        if (code := _command_exit_code(self._files[local])) is not None:
            failure = command_failure(code, status.last_lines, self._launch)
            reason = left_behind.explain(self._scratch, "\n".join(status.last_lines))
            return replace(failure, message=f"{failure.message} {reason}".rstrip())
        if status.ended_at is None and len(self._files) > 1:
            return Failure(Cause.LOST, failure_causes.STOPPED_WITH_ITS_GROUP)
        when = "before the function returned"
        if self._report(local):
            when = "before the threads and processes that the function started had finished"
        return Failure(Cause.REMOTE, f"The function's process {status} {when}; see the log above.")

    def _first_failure(self, results: list[Result]) -> Result:
        """Return the failure that caused the others, with its rank."""
        if len(results) == 1:
            return results[0]
        failures = []
        for ranks, result in zip(self._ranks, results, strict=True):
            if failure := result.failure:
                traceback = f"In rank {ranks.rank} of {ranks.world_size}.\n{failure.traceback}"
                failures.append((result.ended_at, replace(failure, traceback=traceback)))
        failures.sort(key=lambda pair: pair[0])
        ended_at, first = failures[0]
        return Result(failure=failure_causes.root_cause(failures) or first, ended_at=ended_at)


class _Leftovers:
    """Decides how long to wait for processes that the function left, which may still be saving."""

    def __init__(self, scratch: Scratch, log: LogFn) -> None:
        self._scratch = scratch
        self._log = log
        self._began_at: float | None = None
        self._changed_at = self._checked_at = -math.inf
        self._stamps: object = None
        self._has_announced = False

    def keep_waiting(self) -> bool:
        """Return whether leftover processes are running and neither timeout has passed."""
        running = [each for each in descendants.descendants(os.getpid()) if not each.is_debugger()]
        if not running:
            return False
        now = time.monotonic()
        names = ", ".join(map(str, running[:10]))
        self._began_at = self._began_at or now
        if now - self._checked_at > _CHECK_INTERVAL:
            self._checked_at = now
            if (stamps := self._scratch.output_stamps()) != self._stamps:
                self._stamps, self._changed_at = stamps, now
        is_quiet = now - self._changed_at > QUIET_TIMEOUT
        if is_quiet or now - self._began_at > WRITING_TIMEOUT:
            self._log(
                f"Killing the process(es) that the function left running: {names}. A file that one "
                "was writing may be incomplete; wait for it before the function returns."
            )
            return False
        if now - self._began_at > _ANNOUNCE_AFTER and not self._has_announced:
            self._has_announced = True
            self._log(f"The function has returned. Waiting for the process(es) it started: {names}")
        return True


def _command_exit_code(files: ProcessFiles) -> int | None:
    """Return the exit code of the job's program, or None unless the job is a failed command."""
    text = files.command_exit.read_text() if files.command_exit.exists() else ""
    return int(text) if text else None


def command_failure(code: int, last_lines: list[str], launch: Launch) -> Failure:
    """Return the failure of a command's program, with its last exception, if any."""
    status = f"The command {ExitStatus(code, last_lines)}"
    if not last_lines:
        return Failure(Cause.REMOTE, f"{status} and printed nothing.")
    output = "\n".join(["Its last lines:", *last_lines])
    raised = [match[1] for line in last_lines if (match := _EXCEPTION.fullmatch(line))]
    if not raised:
        return Failure(Cause.REMOTE, f"{status}.", output)
    message = f"{status}: {raised[-1]}"
    # A library may print an import error that it has caught, so only the very last line counts.
    if last_lines[-1].startswith("ModuleNotFoundError: "):
        remedy = f"unless the module is your own, add its package to {launch.requirements_origin}"
        if module := re.search(r"No module named '(\w+)", last_lines[-1]):
            own = json.loads(launch.function_env.get(OWN_PACKAGES_VARIABLE, "{}"))
            remedy = own.get(module[1], remedy)
        return Failure(Cause.ENVIRONMENT, f"{message}; {remedy}.", output, retryable=False)
    # A launcher such as torchrun raises an error of its own after that of its process.
    is_launcher = raised[-1].startswith(("ChildFailedError", "CalledProcessError"))
    if any(map(failure_causes.is_out_of_device_memory, raised if is_launcher else raised[-1:])):
        return Failure(Cause.MEMORY, message, output, is_on_device=True)
    cause = Cause.MEMORY if re.match(r"\w*MemoryError", raised[-1]) else Cause.REMOTE
    return Failure(cause, message, output)
