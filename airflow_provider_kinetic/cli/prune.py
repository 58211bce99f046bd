"""``jobs prune``."""

from __future__ import annotations

import functools
import math
import time
from argparse import Namespace
from uuid import UUID

from airflow.models import TaskInstance
from sqlalchemy import select

from airflow_provider_kinetic.cli.console import confirm_and_carry_out, echo, settings, warn
from airflow_provider_kinetic.cli.database import database
from airflow_provider_kinetic.core import queries
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.gcp.provision.plan import Step
from airflow_provider_kinetic.core.monitor import unused_files
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.submit import earlier_jobs
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.operators.task_identity import slot_of
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import job_ids
from airflow_provider_kinetic.runtime.stores.transfer import delete_all

# A deferred task is scheduled and queued again before it collects its job.
_WAITING = ("scheduled", "queued", "running", "deferred", "up_for_retry", "restarting")
_UNKNOWN = "its run is not in this Airflow, or has been cleared"


def prune(args: Namespace) -> None:
    if args.older_than is not None and not 0 <= args.older_than < math.inf:
        raise ConfigurationError("--older-than takes a number of days, 0 or more.")
    client, steps = settings(args).connect(), []
    old_before = 0 if args.older_than is None else time.time() - args.older_than * 86400
    live, removed = run_blocking(client.backend.find(None)), set()
    for summary in run_blocking(
        queries.summaries(client, warn, with_finished=args.older_than is not None)
    ):
        record, job = summary.record, client.job(summary.record.job_id)
        is_script, is_final = "dag_id" not in record.owner, summary.state in queries.FINAL_STATES
        why = None if is_script else _why_unwanted(record)
        title = " ".join(
            [record.job_id, *(f"{value!r}" for value in list(record.owner.values())[:3])]
        )
        is_old = is_final and record.submitted_at < old_before
        if why == _UNKNOWN and not args.include_unknown:
            if record.job_id in live or is_old:
                echo(f"Leaving {title}: {why}. If it is no other Airflow's, add --include-unknown.")
        elif record.job_id in live and not (is_script and is_old):
            if why:
                steps.append(Step(f"Stop {title}: {why}", functools.partial(_stop, job, record)))
        elif is_old and (is_script or why):
            removal = _remove_uncollected if record.job_id in live else _remove_files
            remove = functools.partial(removal, job, record)
            steps.append(Step(f"Remove the log, records and commits of {title}", remove))
            removed.add(record.job_id)
    if args.older_than is not None:
        steps += _store_steps(client.store, old_before, removed)
    confirm_and_carry_out(steps, args, "There is nothing to prune.")


def _store_steps(store: Store, old_before: float, removed: set[str]) -> list[Step]:
    """Return the steps that clear away what belongs to no job that stays."""

    def remove_unused(log: LogFn) -> None:
        # Again, as a job may have come to use one while the question stood.
        unused = unused_files.find(store, older_than=old_before, ignoring=set(), log=log)
        delete_all(store, (key for keys in unused.values() for key in keys), log)
        for shared in unused:
            store.remove_empty_folders(shared)

    def remove_empty(log: LogFn) -> None:
        for job_id in empty:
            store.remove_empty_folders(f"jobs/{job_id}")

    steps = []
    if unused := unused_files.find(store, older_than=old_before, ignoring=removed, log=echo):
        title = f"Remove {len(unused)} source zip(s) and uploaded input(s) that no other job uses"
        steps.append(Step(title, remove_unused))
    if empty := store.folders("jobs", with_empty=True) - job_ids(store):
        steps.append(Step(f"Remove the empty folders of {len(empty)} job(s)", remove_empty))
    return steps


def _why_unwanted(record: JobRecord) -> str | None:
    key: dict[str, object] = {name: record.owner[name] for name in ("dag_id", "task_id", "run_id")}
    key["map_index"] = int(record.owner["map_index"])
    if "region" in record.owner:  # In a loop, the database has the region's index in its place.
        region, _, index = record.owner["region"].partition("/")
        key |= {"region_id": UUID(region), "map_index": int(index)}
    with database() as session:
        ti = session.scalar(select(TaskInstance).filter_by(**key))
        if ti is None or slot_of(record.owner, ti.dag_run) != record.slot:
            return _UNKNOWN
        return None if ti.state in _WAITING else f"its task is {ti.state or 'cleared'}"


def _stop(job: Job, record: JobRecord, log: LogFn) -> None:
    # Again, as the question may have stood for a while.
    if _why_unwanted(record):
        run_blocking(job.stop(log=log))
    else:
        log("      Left alone: its task waits for it again")


def _remove_uncollected(job: Job, record: JobRecord, log: LogFn) -> None:
    if run_blocking(queries.summarise(job, record)).state not in queries.FINAL_STATES:
        log("      Left alone: it was only being submitted")
        return
    run_blocking(job.stop(log=log))  # Which leaves its last commit in its outputs.
    _remove_files(job, record, log)


def _remove_files(job: Job, record: JobRecord, log: LogFn) -> None:
    if "dag_id" in record.owner and not _why_unwanted(record):
        log("      Left alone: its task waits for it again")
        return
    store, outputs = job.files.store, f"{record.output_uri}/"
    keys = [key for key in job.files.all_keys() if not f"{store.uri}/{key}".startswith(outputs)]
    earlier_jobs.forget(store, record)
    # The records go last, so that a removal that is cut short is found again.
    delete_all(store, keys[: -record.attempt], log)
    for key in keys[-record.attempt :]:
        store.delete(key)
    store.remove_empty_folders(job.files.prefix)
