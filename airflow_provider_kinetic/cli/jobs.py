"""The commands ``jobs list``, ``status``, ``logs``, ``cancel`` and ``preempt``."""

from __future__ import annotations

import time
from argparse import Namespace
from contextlib import suppress
from typing import Any

from airflow_provider_kinetic.cli.console import echo, find_job, job_state, settings, show, warn
from airflow_provider_kinetic.core import queries
from airflow_provider_kinetic.core.aio import run_blocking, threads
from airflow_provider_kinetic.core.monitor import last_commit, progress
from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.monitor.observer import FINAL_STATES, Summary
from airflow_provider_kinetic.core.monitor.outcome import CANCELLED
from airflow_provider_kinetic.core.provenance import documents
from airflow_provider_kinetic.core.reports.report import (
    progress_json,
    rehearsal_note,
    shard_progress,
)
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles


def list_jobs(args: Namespace) -> None:
    """Print the live jobs or, with ``--all``, every job in the store."""
    client = settings(args).connect()
    rows = list(map(_row, run_blocking(queries.summaries(client, warn, with_finished=args.all))))
    if args.all:
        found = filter(None, threads("kinetic").map(_pruned_row, queries.pruned(client.store)))
        rows += [row for _, row in sorted(found, key=lambda each: -each[0])]
    empty = "There are no jobs." if args.all else "No job is live; --all lists the finished ones."
    show(rows, args.output, empty)


def status(args: Namespace) -> None:
    """Print a job's state, its output location, and why it is waiting or has failed."""
    job, record = find_job(args)
    summary = run_blocking(job.observer.summarise(record))
    reason = summary.reason
    if export := last_commit.exported(job.files, record):
        reason = f"{reason} {export}"
    elif summary.state == "failed" and not record.shards and job.files.has_commits():
        reason = f"{reason} To copy its last commit to its outputs, run: jobs cancel {args.job_id}"
    reason = f"{reason} {rehearsal_note(record)}".strip()
    row = _row(summary) | {"outputs": record.output_uri, "reason": reason}
    if shards := run_blocking(shard_progress(job.files, record, summary.state)):
        text = str(shards).removeprefix("Shards: ")
        row["shards"] = text if args.output == "table" else progress_json(shards)
    row_per_field = [{"field": name, "value": value} for name, value in row.items()]
    show(row_per_field if args.output == "table" else [row], args.output)


def logs(args: Namespace) -> None:
    """Print the log of every attempt. With ``--follow``, wait for the job and fail if it fails."""
    job, record = find_job(args)
    skipped = {}
    if args.tail is None:
        # With --follow, job.wait prints the current attempt's log.
        last_attempt = record.attempt - 1 if args.follow else record.attempt
        run_blocking(queries.replay(job, record, echo, last=last_attempt))
    elif args.tail < 0:
        raise ConfigurationError("--tail takes a number of lines, 0 or more.")
    else:
        hosts = progress.host_numbers(job.files, record)
        skipped[record.attempt] = queries.tail(job, record, hosts, args.tail, echo)
    if args.follow:
        listener = Listener(note=warn, line=echo, skipped_lines=skipped)
        if failure := run_blocking(job.wait(listener, None)).failure:
            raise failure.to_error()


def cancel(args: Namespace) -> None:
    """Stop a job, even one whose record cannot be read or whose store cannot be used."""
    client = settings(args).connect()
    problem = run_blocking(client.store_problem())
    if problem and args.job_id in run_blocking(client.backend.find(None)):
        warn(f"{problem} The job is stopped without it, and the stop is then recorded if possible.")
        run_blocking(client.job(args.job_id).stop(CANCELLED, log=echo))
        echo(f"{args.job_id} is stopped.")
        return
    try:
        job, record = run_blocking(queries.find(client, args.job_id))
        state = job_state(job, record)
    except UnreadableDocument as error:
        warn(str(error))
        run_blocking(client.job(args.job_id).stop(CANCELLED))
        echo(f"Whatever ran of {args.job_id} at this connection is stopped.")
        return
    run_blocking(job.stop(CANCELLED, log=echo))
    if state in FINAL_STATES:
        echo(f"{record.job_id} had already ended: {state}")
    else:
        echo(f"{record.job_id} is stopped.")


def preempt(args: Namespace) -> None:
    """Give a running job the notice that it gets when it loses its node."""
    job, record = find_job(args)
    run_blocking(job.pin_image_once_seen(record))
    state = job_state(job, record)
    if state != "running" or not run_blocking(job.backend.preempt(record)):
        raise KineticError(f"Only a running job can be preempted, and this one's state is {state}.")
    if record.preemptions < record.max_preemptions:
        when = "by itself" if "dag_id" in record.owner else "once a script waits for its result"
        echo(f"{record.job_id} is preempted, and restarts {when}.")
    else:
        echo(f"{record.job_id} is preempted, and fails: it has used up its max_preemptions.")


def _row(summary: Summary) -> dict[str, Any]:
    record = summary.record
    return {
        "job_id": record.job_id,
        "accelerator": record.accelerator,
        "state": summary.state,
        "age": _age(time.time() - record.first_submitted_at),
        "restarts": record.restarts,
        **_owner_cells(record.owner),
    }


def _pruned_row(files: JobFiles) -> tuple[float, dict[str, Any]] | None:
    """Return when a job with no records was submitted, and its row. None if it is yet to be."""
    given, ending = None, documents.read_ending(files)
    with suppress(UnreadableDocument):
        given = documents.read(files)
    if not given and not files.store.list(files.outputs_prefix, 1):
        return None
    return given.submitted_at if given else 0, {
        "job_id": files.job_id,
        "accelerator": ending and ending.accelerator,
        "state": f"{ending.state}, pruned" if ending else "pruned",
        "age": given and _age(time.time() - given.submitted_at),
        "restarts": None,
        **_owner_cells(given.owner if given else {}),
    }


def _owner_cells(owner: dict[str, str]) -> dict[str, str | None]:
    task = owner.get("task_id") or owner.get("function", "")
    map_index = owner.get("map_index", "-1")
    return {
        "dag": owner.get("dag_id") or owner.get("script"),
        "task": task if map_index == "-1" else f"{task}[{map_index}]",
        "run": owner.get("run_id"),
    }


def _age(seconds: float) -> str:
    """Format a duration in the largest unit of which it has at least two, as in "90m" or "3d"."""
    for unit_seconds, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * unit_seconds:
            return f"{seconds // unit_seconds:.0f}{unit}"
    return f"{int(max(0, seconds))}s"
