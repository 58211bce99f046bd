"""What a runner stores once the function has ended: its outputs, its log and its result."""

from __future__ import annotations

import time
from dataclasses import replace

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, Result, Stage
from airflow_provider_kinetic.runtime.contract.retry import SAVE_POLICY
from airflow_provider_kinetic.runtime.outputs.final_upload import FinalUpload, NoSuchOutput
from airflow_provider_kinetic.runtime.outputs.output_location import OutputLocation
from airflow_provider_kinetic.runtime.runner.runner import Runner

# Seconds between checks, while publishing files, that no watcher has settled the attempt.
_SETTLED_CHECK_INTERVAL = 2.0


def final_result(runner: Runner, result: Result) -> Result:
    """Apply a timeout or SIGTERM to the result, save the outputs and return the result."""
    sigterm_at, preemption_seen = runner.supervisor.terminated_at, runner.scratch.preemption_seen
    if not sigterm_at and preemption_seen.exists():  # Only another host has had the signal.
        sigterm_at = preemption_seen.stat().st_mtime
    failed_after_sigterm = sigterm_at and result.failure and sigterm_at <= result.ended_at
    if result.failure and runner.supervisor.timed_out:
        result = replace(result, failure=protocol.TIMED_OUT)
    elif sigterm_at and (failed_after_sigterm or preemption_seen.exists()):
        # The signal's time sorts this failure before the errors it causes on other hosts.
        result = Result(failure=protocol.TOLD_TO_STOP, ended_at=sigterm_at)
        if preemption_seen.exists() or not runner.processes.have_returned:
            runner.committer.stop()
            return result  # The function did not finish, so its files are not saved.
    if result.failure and runner.launch.hosts > 1:
        # Report first: once other hosts fail, this one may be killed during its upload.
        write_log_and_result(runner, result)
    return _save_outputs(runner, result)


def _save_outputs(runner: Runner, result: Result) -> Result:
    """Upload ``output_dir()``. Return the result, which becomes a failure if that fails."""
    if not runner.has_called_function:
        return result
    checked_at = 0.0

    def raise_if_settled() -> None:
        nonlocal checked_at
        if time.monotonic() - checked_at > _SETTLED_CHECK_INTERVAL:
            runner.raise_if_settled()
            checked_at = time.monotonic()

    location = OutputLocation(
        runner.files,
        runner.stores.open(runner.launch.output_uri),
        runner.attempt,
        runner.writer,
        runner.log.info,
        local_path=runner.folder.path_of,
        raise_if_settled=raise_if_settled,
        predecessors=runner.launch.predecessors,
        records_versions=runner.launch.lists_imports,
    )
    try:
        runner.committer.stop()
        upload = FinalUpload(runner.folder, location, runner.commits.blank_manifest)
        runner.notice.is_saving_outputs = True
        # Only now, as an input may have too many files to look through at each commit.
        runner.work.add_inputs(runner.input_folders)
        if any(runner.scratch.outputs.glob("*")) or runner.input_folders or runner.work.new_files():
            runner.metrics.enter(Stage.UPLOAD)
        owned = runner.folder.final_files(runner.commits.round + 1)
        runner.work.log_saved(owned, runner.log.info)
        runner.retry(lambda: runner.upload(upload, owned, result), SAVE_POLICY)
    except NoSuchOutput as error:
        return replace(result, failure=Failure.of(error))
    except (KineticError, OSError, UnicodeError) as error:
        if runner.notice.has_run_out:
            return replace(result, failure=result.failure or protocol.TOLD_TO_STOP)
        if runner.scratch.is_disk_full():
            runner.scratch.free_space()
        message = f"The outputs could not be saved: {error}"
        runner.log.info(message)
        return replace(result, failure=result.failure or Failure(Cause.LOST, message))
    return result


def write_log_and_result(runner: Runner, result: Result) -> Result:
    """Store the log, the metrics and the result. Return the result as it was stored."""
    result = replace(result, outputs=[])
    if result.failure:
        result = replace(result, value=None, failure=runner.clean_failure(result.failure))

    def write_log() -> None:
        runner.log.save()
        runner.metrics.save()
        runner.usage.save()

    def write_result() -> None:
        if runner.launch.lists_imports and runner.has_called_function:
            runner.store_imports()
        runner.store_result(result)

    try:
        # The log goes first, so that a watcher that sees the result finds the whole log.
        runner.retry(write_log, SAVE_POLICY)
    except (KineticError, OSError):
        if not result.failure:  # The failure may be a full disk, and must still be reported.
            raise
    runner.retry(write_result, SAVE_POLICY)
    if not result.failure:
        runner.scratch.success_marker.touch()
    return result
