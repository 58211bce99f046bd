"""Entry point of the user process: unpickles the call, runs it and writes a report file."""

from __future__ import annotations

import atexit
import dataclasses
import inspect
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib.machinery import ModuleSpec

from airflow_provider_kinetic.exceptions import PackagingError
from airflow_provider_kinetic.runtime.contract import failure_causes, hub
from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.contract.protocol import (
    DEBUG_VARIABLE,
    Cause,
    Failure,
    Result,
)
from airflow_provider_kinetic.runtime.contract.scratch import Instructions, Scratch
from airflow_provider_kinetic.runtime.definitions import call_file, generators
from airflow_provider_kinetic.runtime.user.background_work import BackgroundWork
from airflow_provider_kinetic.runtime.user.report import pickled_results
from airflow_provider_kinetic.runtime.user.report.errors import failure_from
from airflow_provider_kinetic.runtime.user.report.results import to_json_value
from airflow_provider_kinetic.runtime.user.report.returned_paths import ReturnedPaths
from airflow_provider_kinetic.runtime.user.set_up import log_levels
from airflow_provider_kinetic.runtime.user.set_up.framework_hooks import FrameworkHooks


def main() -> None:
    """Run the function, and write its result or failure to the file that the runner reads."""
    scratch = Scratch.own()
    instructions = scratch.read_instructions()
    _extend_path([str(scratch.source / root) for root in instructions.import_roots], instructions)
    log_levels.show_users_info(scratch.source)
    process_id = os.getpid()
    with suppress(OSError):  # Only `jobs exec` needs it.
        scratch.own_process.pid.write_text(str(process_id))
    framework_hooks = FrameworkHooks()
    background = BackgroundWork(scratch, instructions.requirements_origin)
    background.watch_threads()
    # The first atexit handler runs last, after Python has joined threads and child processes.
    atexit.register(background.at_exit)
    result = _run_function(scratch, instructions)
    if os.getpid() != process_id:  # Only the original process reports, not a fork of it.
        return
    background.after_function()
    scratch.reserve.unlink(missing_ok=True)
    files = scratch.own_process
    if result.failure is None:
        files.returned.touch()
    # At a preemption, another host may still need this one's JAX while it saves.
    if result.failure is None or scratch.preemption_seen.exists():
        framework_hooks.wait_for_other_hosts()
    # Report here rather than at exit: ended_at separates the first failure from the errors that it
    # causes in other processes.
    draft = files.report.with_suffix(".draft")
    draft.write_bytes(dataclasses.replace(result, ended_at=time.time()).to_json())
    draft.replace(files.report)


def call_again() -> None:
    """Call the function in a process that the function has started. Its result is not used."""
    log_levels.show_users_info(Scratch.own().source)
    _unpickle_and_call()


def _extend_path(roots: list[str], instructions: Instructions) -> None:
    """Make the shipped code importable, here and in child processes."""
    inherited = os.environ["PYTHONPATH"].split(os.pathsep)
    if instructions.pickles_value:  # A script's folder comes before installed packages.
        sys.path[1:1] = roots
        inherited[1:1] = roots
    else:  # Airflow appends, so that a DAG file named like a package does not shadow it.
        sys.path += roots
        inherited += roots
    os.environ["PYTHONPATH"] = os.pathsep.join(inherited)


def _run_function(scratch: Scratch, instructions: Instructions) -> Result:
    """Set up mounts and data sets, call the function, and convert its value or exception."""
    process_id = os.getpid()
    try:
        if instructions.inputs.mounts:
            from airflow_provider_kinetic.runtime.contract import mounts

            mounts.mount_volumes(instructions.inputs.mounts, scratch.own_process.mount_root)
        threading.Thread(target=_watch_runner, args=[instructions.lifeline], daemon=True).start()
        with scratch.once("data-sets") as is_first:
            for folder, uri in instructions.inputs.data_sets.items() if is_first else ():
                hub.download(uri, folder)
        if instructions.debug and instructions.is_command:
            os.environ[DEBUG_VARIABLE] = "1"
        elif instructions.debug:
            from airflow_provider_kinetic.runtime.debugging.listen import wait_for_debugger

            wait_for_debugger()
        value = _unpickle_and_call()
    except BaseException as error:
        return Result(failure=failure_from(error, instructions.requirements_origin))
    is_fork = os.getpid() != process_id
    has_result = value is not None or (instructions.pickles_value and generators.SHARED)
    if not instructions.keep_value or Ranks.own().local_rank > 0 or is_fork or not has_result:
        return Result()
    paths = ReturnedPaths(
        scratch, instructions.output_uri, instructions.has_container, instructions.inputs.originals
    )
    if instructions.pickles_value:
        pickled_results.save(value, scratch, paths)
    try:
        return Result(value=to_json_value(value, paths), outputs=sorted(paths.names))
    except Exception as error:
        # A device works asynchronously, so its error may surface only when the result is read.
        if failure_causes.is_from_device(f"{type(error).__name__}: {error}"):
            return Result(failure=failure_from(error, instructions.requirements_origin))
        if scratch.value.exists():  # The pickled result is enough for a script.
            return Result(outputs=sorted(paths.names))
        problem = str(error)
        if not isinstance(error, PackagingError):
            problem = f"The result cannot become JSON ({error!r}); return plain values or a path."
        message = f"{problem} The outputs are kept, and the log says where."
        return Result(failure=Failure(Cause.PACKAGING, message, retryable=False))


def _unpickle_and_call() -> object:
    function, args, kwargs = call_file.load()
    # multiprocessing and Lightning run the module of this name in each process that they start.
    sys.modules["__main__"].__spec__ = ModuleSpec(f"{__package__}.spawned_main", None)
    try:
        value = function(*args, **kwargs)
        if inspect.iscoroutine(value):
            import asyncio

            return asyncio.run(value)
    except SystemExit as error:
        is_zero = error.code is None or (isinstance(error.code, int) and error.code == 0)
        # A SIGTERM handler that saves a checkpoint often exits with 0, though the work is not done.
        if is_zero and not Scratch.own().preempted.exists():
            return None
        raise
    return value


def _watch_runner(lifeline: int) -> None:
    """Kill this process group when the runner dies, as nothing would collect its results.

    The read returns when the runner's end of the ``lifeline`` pipe closes.
    """
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)
