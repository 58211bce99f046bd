"""The runner: the process that supervises the user's function on each host of a job."""

from __future__ import annotations

import signal
import time
from contextlib import suppress
from dataclasses import replace

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, Result, Stage
from airflow_provider_kinetic.runtime.contract.retry import stop_retrying_at
from airflow_provider_kinetic.runtime.contract.scratch import LocalInputs
from airflow_provider_kinetic.runtime.install import environments
from airflow_provider_kinetic.runtime.runner import ending
from airflow_provider_kinetic.runtime.runner.committer import AutomaticCommits
from airflow_provider_kinetic.runtime.runner.notice import STOP_RETRY_TIMEOUT
from airflow_provider_kinetic.runtime.runner.preparation import Preparation
from airflow_provider_kinetic.runtime.runner.runner import Runner


def run(runner: Runner) -> int:
    """Run a host, store its result and return its exit code. Raise if that cannot be stored."""
    preparation = Preparation(runner)
    signal.signal(signal.SIGTERM, lambda *_: _on_sigterm(runner))
    if runner.launch.deadline is not None:
        stop_retrying_at(runner.launch.deadline + STOP_RETRY_TIMEOUT)
    try:
        result = _call(runner, *preparation.run())
        runner.folder.placeholders.raise_if_failed()
    except Exception as error:
        result = Result(failure=runner.failure_from(error))
    preparation.stop_downloads()
    runner.scratch.reserve.unlink(missing_ok=True)
    result = replace(result, ended_at=result.ended_at or time.time())
    runner.log.prefix = ""
    try:
        runner.connect()
    except KineticError as error:
        raise (result.failure or Failure.of(error)).to_error() from None
    result = ending.final_result(runner, result)
    runner.paths.release()
    preparation.wait_for_pins()
    runner.metrics.enter(Stage.OVER)
    return runner.exit_code(ending.write_log_and_result(runner, result))


def _on_sigterm(runner: Runner) -> None:
    runner.notice.give()
    with suppress(OSError):  # A full disk must not keep the job from stopping.
        runner.scratch.preempted.touch()
    runner.supervisor.terminate()


def _call(runner: Runner, environment: environments.Environment, inputs: LocalInputs) -> Result:
    """Run the function. A command that resumes from its own files has its commits made for it."""
    runner.metrics.enter(Stage.RUN)
    runner.committer.start()
    runner.has_called_function = True
    if not runner.launch.is_resumable:
        return runner.call(environment, inputs)
    commits = AutomaticCommits(runner.folder, runner.committer, runner.log.info)
    runner.supervisor.before_sigterm = commits.before_sigterm
    commits.start()
    result = runner.call(environment, inputs)
    commits.stop()
    if failure := result.failure:
        has_chosen = runner.processes.have_given_up and failure.cause is not Cause.MEMORY
        with suppress(OSError):
            commits.commit_last(None if has_chosen else result.ended_at)
    return result
