"""Starts the user process, and works out its result from its report file and exit code."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Mapping

from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, Launch, Result
from airflow_provider_kinetic.runtime.contract.scratch import Instructions, LocalInputs, Scratch
from airflow_provider_kinetic.runtime.install.environments import Environment
from airflow_provider_kinetic.runtime.process.supervisor import Supervisor
from airflow_provider_kinetic.runtime.runner import command_failure, memory, unsaved_files
from airflow_provider_kinetic.runtime.runner.leftovers import LeftoverProcesses

# Seconds that threads may keep the user process alive after the function raised. After a normal
# return there is no limit, as in Python.
FAILURE_GRACE = 120.0
# The same limit for a job with several hosts. It is short because the other hosts must be stopped
# soon, and JAX's exit handler would wait for them.
GROUP_FAILURE_GRACE = 2.0


def run_function(
    launch: Launch,
    scratch: Scratch,
    supervisor: Supervisor,
    *,
    environment: Environment,
    env: Mapping[str, str],
    inputs: LocalInputs,
) -> Result:
    """Run the task's function in a child process, and return this host's result."""
    # The write end stays open until the runner exits, which the user process detects as EOF.
    lifeline, _write_end = os.pipe()
    instructions = Instructions(
        import_roots=launch.import_roots,
        inputs=inputs,
        output_uri=launch.output_uri,
        keep_value=launch.keep_value,
        pickles_value=launch.pickles_value,
        requirements_origin=launch.requirements_origin,
        lifeline=lifeline,
    )
    scratch.instructions.write_bytes(instructions.to_json())
    bootstrap, python = sys.path[0], environment.python
    search_path = [bootstrap, environment.extra_packages, env.get("PYTHONPATH")]
    programs = [str(python.parent), env.get("PATH", os.defpath)]
    if environment.extra_packages:
        programs.insert(0, str(environment.extra_packages / "bin"))
    env = {
        **env,
        "PATH": os.pathsep.join(programs),
        "PYTHONPATH": os.pathsep.join(str(entry) for entry in search_path if entry),
    }

    @functools.cache
    def report() -> Result:
        return Result.from_json(scratch.report.read_bytes())

    def has_succeeded() -> bool:
        return scratch.report.exists() and report().failure is None

    def is_overdue() -> bool:
        if not scratch.report.exists() or has_succeeded():
            return False
        grace = GROUP_FAILURE_GRACE if launch.hosts > 1 else FAILURE_GRACE
        return time.time() - report().ended_at > grace

    leftovers = LeftoverProcesses(scratch.outputs, supervisor.log.info)
    leftovers_pending = False

    def wait_for_leftovers() -> bool:
        nonlocal leftovers_pending
        # If the job is stopped during this wait, it does not succeed: a file may be half-written.
        if leftovers_pending and supervisor.is_stopped:
            return False
        leftovers_pending = has_succeeded() and leftovers.keep_waiting()
        return leftovers_pending and not supervisor.is_stopped

    oom_kills_before = memory.oom_kills()
    exit_status = supervisor.run(
        [str(python), bootstrap, "call"],
        env,
        cwd=scratch.work,
        pass_fds=[lifeline],
        overdue=is_overdue,
        wait_for_leftovers=wait_for_leftovers,
    )
    if supervisor.log.is_broken:
        return Result(failure=Failure.disk_full(scratch.root))
    is_cut_short = leftovers_pending or exit_status.was_interrupted
    is_finished = not is_cut_short and (exit_status.code == 0 or scratch.threads_joined.exists())
    if is_finished and has_succeeded():
        unsaved_files.warn(scratch, supervisor.log.info)
    if scratch.report.exists() and (is_finished or report().failure):
        return report()
    if memory.oom_kills() > oom_kills_before:
        return Result(failure=Failure.out_of_memory(memory.describe_limit()))
    if scratch.is_disk_full():
        return Result(failure=Failure.disk_full(scratch.root))
    if (code := command_failure.exit_code(scratch)) is not None:
        return Result(failure=command_failure.describe(code, exit_status.last_lines, launch))
    when = "before the function returned"
    if scratch.report.exists():
        when = "before the threads and processes that the function started had finished"
    message = f"The function's process {exit_status} {when}; see the log above."
    return Result(failure=Failure(Cause.REMOTE, message))
