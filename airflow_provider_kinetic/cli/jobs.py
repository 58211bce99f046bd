"""``jobs list``, ``status``, ``logs`` and ``cancel``."""

from __future__ import annotations

import time
from argparse import Namespace
from typing import Any

from airflow_provider_kinetic.cli.console import echo, settings, show, warn
from airflow_provider_kinetic.core import queries
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.monitor import last_commit
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.monitor.outcome import CANCELLED
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord


def list_jobs(args: Namespace) -> None:
    found = run_blocking(queries.summaries(settings(args).connect(), warn, with_finished=args.all))
    empty = "There are no jobs." if args.all else "No job is live; --all lists the finished ones."
    show([_row(summary) for summary in found], args.output, empty)


def status(args: Namespace) -> None:
    job, record = _find(args)
    summary = run_blocking(queries.summarise(job, record))
    reason = summary.reason
    if export := last_commit.exported(job.files, record):
        reason = f"{reason} {export}"
    elif summary.state == "failed" and job.files.store.list(job.files.commits_prefix, 1):
        reason = f"{reason} To copy its last commit to its outputs, run: jobs cancel {args.job_id}"
    row = _row(summary) | {"outputs": record.output_uri, "reason": reason}
    sideways = [{"field": name, "value": value} for name, value in row.items()]
    show(sideways if args.output == "table" else [row], args.output)


def logs(args: Namespace) -> None:
    job, record = _find(args)
    run_blocking(queries.replay(job, record, echo, last=record.attempt - args.follow))
    if args.follow:
        listener = Listener(note=warn, line=echo)
        if failure := run_blocking(job.wait(listener, None)).failure:
            raise failure.to_error()


def cancel(args: Namespace) -> None:
    try:
        job, record = _find(args)
        before = run_blocking(queries.summarise(job, record)).state
    except UnreadableDocument as error:
        warn(str(error))
        run_blocking(settings(args).connect().job(args.job_id).stop(CANCELLED))
        echo(f"Whatever ran of {args.job_id} at this connection is stopped.")
        return
    run_blocking(job.stop(CANCELLED, log=echo))
    ended = before in queries.FINAL_STATES
    echo(
        f"{record.job_id} had already ended: {before}" if ended else f"{record.job_id} is stopped."
    )


def _find(args: Namespace) -> tuple[Job, JobRecord]:
    return run_blocking(queries.find(settings(args).connect(), args.job_id))


def _row(summary: queries.Summary) -> dict[str, Any]:
    record, owner = summary.record, summary.record.owner
    index = owner.get("map_index", "-1")
    return {
        "job_id": record.job_id,
        "accelerator": record.accelerator,
        "state": summary.state,
        "age": _age(time.time() - record.first_submitted_at),
        "restarts": record.preemptions,
        "dag": owner.get("dag_id") or owner.get("script"),
        "task": (owner.get("task_id") or owner.get("function", ""))
        + f"[{index}]" * (index != "-1"),
        "run": owner.get("run_id"),
    }


def _age(seconds: float) -> str:
    units = ((86400, "d"), (3600, "h"), (60, "m"))
    size, unit = next(((size, unit) for size, unit in units if seconds >= 2 * size), (1, "s"))
    return f"{max(0, seconds) // size:.0f}{unit}"
