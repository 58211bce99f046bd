"""What a function may call inside a job. Outside one it all still works, for unit tests."""

from __future__ import annotations

import functools
import os
import tempfile
import time
import uuid
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.user import metrics

TEMPORARY_OUTPUT_PREFIX = "kinetic-outputs-"


def output_dir() -> Path:
    """Return a local directory that is uploaded to ``KINETIC_OUTPUT_DIR`` when the function ends.

    Outside a job it is ``KINETIC_OUTPUT_DIR`` if that is a local path, or else a temporary
    directory that stays the same for the whole process.
    """
    if scratch := Scratch.current():
        directory = scratch.outputs
    elif (uri := os.environ.get(protocol.OUTPUT_URI_VARIABLE)) and "://" not in uri:
        directory = Path(uri)
    else:
        directory = _temporary_output_dir()
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def commit(all_hosts: bool = True) -> None:
    """Make what is in ``output_dir()`` now the point from which the job restarts.

    It returns once the changed files are stored. Outside a job it does nothing.

    :param all_hosts: By default a commit counts once every host has made it, so all must call this
        equally often. Pass False on one host whose ``output_dir()`` holds the whole checkpoint.
    """
    if (scratch := Scratch.current()) is None:
        return
    metrics.flush()
    request = (
        scratch.commit_requests / f"{'all' if all_hosts else 'solo'}-{uuid.uuid4().hex}.request"
    )
    request.touch()
    while request.exists():
        time.sleep(0.01)
    done, failed = request.with_suffix(".done"), request.with_suffix(".failed")
    if done.exists():
        done.unlink()
        return
    problem = failed.read_text() if failed.exists() else ""
    failed.unlink(missing_ok=True)
    raise KineticError(problem or protocol.Failure.disk_full(scratch.root).message)


def preempted() -> bool:
    """Say whether the job is about to lose its node, and should ``commit()`` and return.

    Once a function has asked, SIGTERM sets this instead of ending it. It stays false outside a job,
    and in one of several hosts, which could not all stop at the same step.
    """
    if (scratch := Scratch.current()) is None or host_count() > 1:
        return False
    if scratch.preempted.exists():
        scratch.preemption_seen.touch()
        return True
    if not scratch.polls_preemption.exists():
        scratch.polls_preemption.touch()
    return False


def host_index() -> int:
    """Return this host's place in the job, from 0."""
    return int(os.environ.get(protocol.HOST_INDEX_VARIABLE, 0))


def host_count() -> int:
    """Return how many hosts run the function."""
    return int(os.environ.get(protocol.HOST_COUNT_VARIABLE, 1))


@functools.cache
def _temporary_output_dir() -> Path:
    return Path(tempfile.mkdtemp(prefix=TEMPORARY_OUTPUT_PREFIX))
