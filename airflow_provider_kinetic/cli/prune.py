"""``jobs prune``."""

from __future__ import annotations

import functools
import math
import time
from argparse import Namespace

from airflow.models import TaskInstance
from sqlalchemy import select

from airflow_provider_kinetic.cli.console import confirm_and_carry_out, say, settings
from airflow_provider_kinetic.cli.database import database
from airflow_provider_kinetic.core import overview
from airflow_provider_kinetic.core.blocking import run_blocking
from airflow_provider_kinetic.core.cloud.plan import Step
from airflow_provider_kinetic.core.lifecycle import Job
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.operators.context import slot_of
from airflow_provider_kinetic.runtime.outages import Say
from airflow_provider_kinetic.runtime.protocol import JobRecord
from airflow_provider_kinetic.runtime.stores.transfer import transfer

# A deferred task is scheduled and queued again before it collects its job.
_WAITING = ("scheduled", "queued", "running", "deferred", "up_for_retry", "restarting")
_UNKNOWN = "its run is not in this Airflow, or has been cleared"


def prune(args: Namespace) -> None:
    if args.older_than is not None and not 0 <= args.older_than < math.inf:
        raise ConfigurationError("--older-than takes a number of days, 0 or more.")
    client, steps = settings(args).connect(), []
    old_before = 0 if args.older_than is None else time.time() - args.older_than * 86400
    live = run_blocking(client.backend.find(None))
    for summary in run_blocking(
        overview.summaries(client, with_finished=args.older_than is not None)
    ):
        record, job = summary.record, client.job(summary.record.job_id)
        is_script, is_final = "dag_id" not in record.owner, summary.state in overview.FINAL_STATES
        why = None if is_script else _why_unwanted(record)
        title = " ".join(
            [record.job_id, *(f"{value!r}" for value in list(record.owner.values())[:3])]
        )
        is_old = is_final and record.submitted_at < old_before
        if why == _UNKNOWN and not args.include_unknown:
            if record.job_id in live or is_old:
                say(f"Leaving {title}: {why}. If it is no other Airflow's, add --include-unknown.")
        elif record.job_id in live and not (is_script and is_old):
            if why:
                steps.append(Step(f"Stop {title}: {why}", functools.partial(_stop, job, record)))
        elif is_old and (is_script or why):
            removal = _remove_uncollected if record.job_id in live else _remove_files
            remove = functools.partial(removal, job, record)
            steps.append(Step(f"Remove the log, records and commits of {title}", remove))
    confirm_and_carry_out(steps, args, "There is nothing to prune.")


def _why_unwanted(record: JobRecord) -> str | None:
    key: dict[str, object] = {name: record.owner[name] for name in ("dag_id", "task_id", "run_id")}
    key["map_index"] = int(record.owner["map_index"])
    with database() as session:
        ti = session.scalar(select(TaskInstance).filter_by(**key))
        if ti is None or slot_of(ti, ti.dag_run) != record.slot:
            return _UNKNOWN
        return None if ti.state in _WAITING else f"its task is {ti.state or 'cleared'}"


def _stop(job: Job, record: JobRecord, say: Say) -> None:
    # Again, as the question may have stood for a while.
    if _why_unwanted(record):
        run_blocking(job.stop())
    else:
        say("      Left alone: its task waits for it again")


def _remove_uncollected(job: Job, record: JobRecord, say: Say) -> None:
    if run_blocking(overview.summarise(job, record)).state not in overview.FINAL_STATES:
        say("      Left alone: it was only being submitted")
        return
    run_blocking(job.backend.cancel(record))
    _remove_files(job, record, say)


def _remove_files(job: Job, record: JobRecord, say: Say) -> None:
    if "dag_id" in record.owner and not _why_unwanted(record):
        say("      Left alone: its task waits for it again")
        return
    store, outputs = job.files.store, f"{record.output_uri}/"
    keys = [key for key in job.files.all_keys() if not f"{store.uri}/{key}".startswith(outputs)]
    # The records go last, so that a removal that is cut short is found again.
    transfer(lambda key, _: store.delete(key), dict.fromkeys(keys[: -record.attempt], 0), say)
    for key in keys[-record.attempt :]:
        store.delete(key)
