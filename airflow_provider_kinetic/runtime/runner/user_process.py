"""Starting the function's process, and telling from what it left how it ended."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Mapping

from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, Launch, Result
from airflow_provider_kinetic.runtime.contract.scratch import Instructions, Scratch
from airflow_provider_kinetic.runtime.install.environments import Environment
from airflow_provider_kinetic.runtime.process.supervisor import Supervisor
from airflow_provider_kinetic.runtime.runner import memory
from airflow_provider_kinetic.runtime.runner.input_download import LocalInputs
from airflow_provider_kinetic.runtime.runner.leftovers import LeftoverProcesses

# How long the threads of a function that raised may hold its process. After a return there is no
# limit, as in Python.
FAILURE_GRACE = 120.0
# After a failure the other hosts must be told soon, and JAX would wait for them at its exit.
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
    lifeline, _held_until_the_runner_ends = os.pipe()
    instructions = Instructions(
        import_roots=launch.import_roots,
        input_paths=inputs.paths,
        mounts=inputs.mounts,
        data_sets=inputs.data_sets,
        output_uri=launch.output_uri,
        keep_value=launch.keep_value,
        pickles_value=launch.pickles_value,
        requirements_origin=launch.requirements_origin,
        lifeline=lifeline,
    )
    scratch.instructions.write_bytes(instructions.to_json())
    bootstrap, python = sys.path[0], environment.python
    search_path = [bootstrap, environment.extra_packages, env.get("PYTHONPATH")]
    env = {
        **env,
        "PATH": os.pathsep.join([str(python.parent), env.get("PATH", os.defpath)]),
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

    leftovers, was_cut_short = LeftoverProcesses(scratch.outputs, supervisor.log.info), False

    def wait_for_leftovers() -> bool:
        nonlocal was_cut_short
        # Until they have had their time, a success could hold a half-written file.
        was_cut_short = has_succeeded() and leftovers.keep_waiting()
        return was_cut_short and not supervisor.is_stopped

    oom_kills = memory.oom_kills()
    ended = supervisor.run(
        [str(python), bootstrap, "call"],
        env,
        cwd=scratch.work,
        pass_fds=[lifeline],
        overdue=is_overdue,
        wait_for_leftovers=wait_for_leftovers,
    )
    if supervisor.log.is_broken:
        return Result(failure=Failure.disk_full(scratch.root))
    is_finished = not was_cut_short and (ended.code == 0 or scratch.threads_joined.exists())
    if scratch.report.exists() and (is_finished or report().failure):
        return report()
    if memory.oom_kills() > oom_kills:
        return Result(failure=Failure.out_of_memory(memory.describe_limit()))
    if scratch.is_disk_full():
        return Result(failure=Failure.disk_full(scratch.root))
    when = "before the function returned"
    if scratch.report.exists():
        when = "before the threads and processes that the function started had finished"
    message = f"The function's process {ended} {when}; see the log above."
    return Result(failure=Failure(Cause.REMOTE, message))
