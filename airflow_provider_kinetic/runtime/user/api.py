"""The public functions that a task's function calls inside a job.

They also work outside a job, so that the function can be unit-tested.
"""

from __future__ import annotations

import functools
import os
import tempfile
import time
from pathlib import Path

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import protocol, timekeeping
from airflow_provider_kinetic.runtime.contract.commit_request import Action, ask
from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.user import agreement, metrics, rehearsal

# Name prefix of the temporary directory that output_dir() returns outside a job.
TEMPORARY_OUTPUT_PREFIX = "kinetic-outputs-"

_is_preempted = False


def output_dir() -> Path:
    """Return the local directory in which to save the job's output files.

    When the function ends, the files are uploaded to the task's output location, whose URI is in
    ``KINETIC_OUTPUT_DIR``. If the function returns a path inside this directory, the task's result
    is the URI of the uploaded file. After a restart or a retry, the directory starts with the files
    of the last ``commit()``. A host's processes share one directory, and the hosts' are merged.

    Outside a job it is ``KINETIC_OUTPUT_DIR`` if that is a local path, or else a temporary
    directory that stays the same for the whole process. ``kinetic.testing.job()`` gives a new one.

    .. code-block:: python

        import airflow_provider_kinetic as kinetic

        report = kinetic.output_dir() / "report.txt"
        report.write_text("accuracy: 0.97")

    :return: The directory, which already exists.
    """
    if scratch := Scratch.current():
        directory = scratch.outputs
    elif (uri := os.environ.get(protocol.OUTPUT_URI_VARIABLE)) and "://" not in uri:
        directory = Path(uri)
    else:
        directory = _temporary_output_dir()
    # In a command it is a link, to a folder that may not exist yet.
    directory.resolve().mkdir(parents=True, exist_ok=True)
    return directory


def commit(all_hosts: bool = True, wait: bool = True, *, sharded: bool = False) -> None:
    """Store a snapshot of ``output_dir()``, and the working directory's new files, to restart from.

    After a preemption or an Airflow retry, the function runs again from its beginning, with
    both folders restored to the last complete commit. Only changed files are uploaded, and the
    call blocks until they are stored. If the store is down or denies access for 5 minutes, the
    commit is skipped with a line in the log, and the previous one is kept. Outside a job this does
    nothing.

    .. code-block:: python

        import airflow_provider_kinetic as kinetic

        saved = kinetic.output_dir() / "epochs_done.txt"
        first = int(saved.read_text()) if saved.exists() else 0
        for epoch in range(first, 10):
            ...  # Train one epoch, and save the weights in output_dir().
            saved.write_text(str(epoch + 1))
            kinetic.commit()

    :param all_hosts: If True, the commit is complete once every process of every host has made it,
        so all must call this equally often. A host's processes wait for each other, and hosts do
        not. Pass False to commit from one process, whose host's ``output_dir()`` holds the whole
        checkpoint; a restart gives every host those files.
    :param wait: If False, return at once, and upload the files as they are now in the background.
        The next commit and the job's end wait for that. If it fails, the log says so, and the next
        commit blocks.
    :param sharded: If True, each host's files of 1 MiB or more are its own shards. After a restart
        on as many hosts, a host sees every file, but downloads another's shard only when one of its
        processes opens it.
    :raises ConfigurationError: If ``sharded`` is given with ``all_hosts=False``.
    :raises KineticError: If the snapshot cannot be made, for example because a file was rewritten
        during the commit or the disk is full.
    """
    if sharded and not all_hosts:
        raise ConfigurationError(
            "A sharded commit needs every host's shards; leave out all_hosts=False, or leave out "
            "sharded=True if this host has the whole checkpoint."
        )
    if (scratch := Scratch.current()) is None:
        if rehearsal.stand_in:
            rehearsal.stand_in.commits += 1
        return
    if scratch.shards.exists():
        raise ConfigurationError("A task with Shards stores each as it is done; remove commit().")
    metrics.flush()
    began_at = time.monotonic()
    together = Action.SHARDED if sharded else Action.ALL_HOSTS
    must_wait = bool(wait) or rehearsal.VARIABLE in os.environ
    ask(scratch, together if all_hosts else Action.SOLO, wait=must_wait)
    timekeeping.note_save(time.monotonic() - began_at)
    rehearsal.after_commit(scratch, all_hosts)


def preempted() -> bool:
    """Return whether the job is about to lose its node, and should ``commit()`` and return.

    After the first call, SIGTERM makes this return True instead of terminating the function, so
    keep calling it regularly. Once it has returned True, the attempt counts as preempted and the
    function's return value is ignored. A spot node on GKE gives 15 seconds of notice and a failed
    node gives none, so commit periodically as well.

    With several hosts or processes, all must call this equally often, as once in each step. It then
    turns True for all of them at the same call, so that none is left waiting in a collective.

    .. code-block:: python

        import airflow_provider_kinetic as kinetic

        for step in range(1000):
            ...  # Train one step.
            if kinetic.preempted():
                ...  # Save a checkpoint in output_dir().
                kinetic.commit()
                break

    :return: True once the job has received SIGTERM. Outside a job it is False, unless a test
        asks otherwise.
    """
    global _is_preempted
    if (scratch := Scratch.current()) is None:
        return rehearsal.stand_in is not None and rehearsal.stand_in._poll()
    timekeeping.note_first_step()
    agreement.expect_notice()
    has_notice = rehearsal.is_preempted_at_poll(scratch) or scratch.preempted.exists()
    if not _is_preempted and agreement.agree(agreement.STOP, has_notice):
        _is_preempted = True
        scratch.preemption_seen.touch()
        scratch.preempted.touch()
    return _is_preempted


def host_index() -> int:
    """Return this host's rank in the job, from 0 to ``host_count() - 1``.

    On a TPU, ``jax.process_index()`` can differ from this rank.

    .. code-block:: python

        import airflow_provider_kinetic as kinetic

        if kinetic.host_index() == 0:
            (kinetic.output_dir() / "labels.txt").write_text("cat dog")

    :return: The rank. It is 0 outside a job.
    """
    return Ranks.own().host


def host_count() -> int:
    """Return the number of hosts in the job. Each runs the function, in each process.

    .. code-block:: python

        import airflow_provider_kinetic as kinetic

        shards = [f"train-{number}.parquet" for number in range(8)]
        own_shards = shards[kinetic.host_index() :: kinetic.host_count()]

    :return: The number of hosts. It is 1 outside a job.
    """
    return Ranks.own().hosts


@functools.cache
def _temporary_output_dir() -> Path:
    return Path(tempfile.mkdtemp(prefix=TEMPORARY_OUTPUT_PREFIX))
