"""The ``jobs prune`` command, which stops abandoned jobs and deletes the files of old ones."""

from __future__ import annotations

import asyncio
import functools
import math
import time
from argparse import Namespace
from collections.abc import Mapping

from airflow_provider_kinetic.cli import removal, retention, unused_files, unused_shards
from airflow_provider_kinetic.cli.airflow_runs import UNKNOWN_RUN, why_abandoned
from airflow_provider_kinetic.cli.console import confirm_and_carry_out, echo, settings, warn
from airflow_provider_kinetic.core import queries
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.client import Client
from airflow_provider_kinetic.core.gcp.provision.plan import Step
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.observer import FINAL_STATES
from airflow_provider_kinetic.core.reports.outputs import size_text
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.outputs.manifests import format_names
from airflow_provider_kinetic.runtime.stores.transfer import delete_all

_INCLUDE_UNKNOWN = "If it is no other Airflow's, add --include-unknown."


def prune(args: Namespace) -> None:
    """Stop the jobs whose Airflow task no longer waits for them.

    With ``--older-than``, also delete old jobs' logs and records, and with ``--outputs`` their last
    commits and their outputs in the store.
    """
    deletes_files = args.older_than is not None
    if deletes_files and not 0 <= args.older_than < math.inf:
        raise ConfigurationError("--older-than takes a number of days, 0 or more.")
    if args.outputs and not deletes_files:
        raise ConfigurationError("--outputs needs an age; add --older-than DAYS.")
    client = settings(args).connect()
    if problem := run_blocking(client.store_problem()):
        warn(f"{problem} Without it, only the jobs of this Airflow's runs can be stopped.")
        confirm_and_carry_out(_steps_without_store(client), args, "There is nothing to stop.")
        if deletes_files or args.include_unknown:
            raise KineticError("Nothing else was pruned; run this again when the store is back.")
        return
    cutoff = time.time() - args.older_than * 86400 if deletes_files else 0
    live = run_blocking(client.backend.find(None))
    steps, old, resumable = [], {}, []
    for summary in run_blocking(queries.summaries(client, warn, with_finished=deletes_files)):
        record, job = summary.record, client.job(summary.record.job_id)
        is_script = "dag_id" not in record.owner
        why = None if is_script else why_abandoned(record.slot, record.owner)
        title = _title(record.job_id, record.owner)
        is_old = summary.state in FINAL_STATES and record.submitted_at < cutoff
        if why == UNKNOWN_RUN and not args.include_unknown:
            if record.job_id in live or is_old:
                echo(f"Leaving {title}: {why}. {_INCLUDE_UNKNOWN}")
        elif record.job_id in live and not (is_script and is_old):
            if why:
                steps.append(Step(f"Stop {title}: {why}", functools.partial(_stop, job, record)))
        elif is_old and (is_script or why):
            if args.outputs or summary.state == "success" or not job.files.has_commits():
                old[record.job_id] = record
                continue
            resumable.append(record.job_id)
            if record.job_id in live:
                collect = functools.partial(removal.collect, job, record, is_live=True)
                steps.append(Step(f"Free what {title} still holds", collect))
    if resumable:
        names = format_names(resumable)
        echo(f"Leaving {names}, which can be resumed. Only --outputs removes a last commit.")
    if deletes_files:
        steps += _removal_steps(client, cutoff, old, live, args)
    confirm_and_carry_out(steps, args, "There is nothing to prune.")


def _title(job_id: str, owner: Mapping[str, str]) -> str:
    return " ".join([job_id, *map(repr, list(owner.values())[:3])])


def _steps_without_store(client: Client) -> list[Step]:
    """Return a step that stops this Airflow's abandoned jobs, as the backend alone knows them."""
    owners = run_blocking(client.backend.owners(None))

    def is_abandoned(job_id: str) -> bool:
        slot, fields = owners[job_id]
        return "dag_id" in fields and why_abandoned(slot, fields) not in (None, UNKNOWN_RUN)

    async def stop_together(ids: list[str], log: LogFn) -> None:
        await asyncio.gather(*(client.job(each).stop(log=log) for each in ids))

    def stop(log: LogFn) -> None:
        # Check again, as a task's state may have changed during the confirmation prompt.
        run_blocking(stop_together(list(filter(is_abandoned, planned)), log))

    planned = sorted(filter(is_abandoned, owners))
    return [Step(f"Stop {', '.join(planned)}: no task waits for them", stop)] if planned else []


def _stop(job: Job, record: JobRecord, log: LogFn) -> None:
    # Check again, as the task's state may have changed during the confirmation prompt.
    if why_abandoned(record.slot, record.owner):
        run_blocking(job.stop(log=log))
    else:
        log("      Left alone: its task waits for it again")


def _removal_steps(
    client: Client, cutoff: float, old: dict[str, JobRecord], live: set[str], args: Namespace
) -> list[Step]:
    """Return the steps that remove files from the store.

    :param old: The records of the jobs that are old enough, and that no task waits for.
    :param live: The jobs of which the backend still has something.
    """
    decide = functools.partial(retention.decide, client, cutoff, old.keys(), args)
    # A job may be kept, promoted or read while the plan waits for an answer. So the first step
    # decides again, and so does the one that looks for outputs, after files were rescued.
    planned, decide_again = decide(), functools.cache(decide)
    for job_id in sorted(planned.unknown):
        echo(f"Leaving what is left of {job_id}: {UNKNOWN_RUN}. {_INCLUDE_UNKNOWN}")
    if kept := old.keys() & planned.untouched:
        echo(f"Leaving {len(kept)} old job(s) that are kept, named by an asset event, or needed.")

    def remove_records(job_id: str, log: LogFn) -> None:
        job, record = client.job(job_id), old[job_id]
        if job_id in decide_again().untouched:
            log("      Left alone: it is now kept")
        elif removal.collect(job, record, log, is_live=job_id in live):
            removal.rescue_outputs(job, record, log)
            removal.remove_records(job.files, record, log)

    def delete(job_id: str, log: LogFn) -> None:
        job, record, decided = client.job(job_id), old.get(job_id), decide_again()
        if job_id not in decided.deleted:
            log("      Left alone: it is now kept or needed")
        elif not record or removal.collect(job, record, log, is_live=job_id in live):
            removal.delete_job(job.files, record, decided.cache_entries.get(job_id, []), log)

    def forget(log: LogFn) -> None:
        decided = decide()
        for job_id in planned.forgotten & decided.forgotten:
            if (files := client.job(job_id).files).latest_record() is None:
                removal.delete_job(files, None, decided.cache_entries.get(job_id, []), log)

    steps, total = [], 0
    # These go first, so that from then on no call is given outputs that are about to go.
    if entries := [key for name in planned.deleted for key in planned.cache_entries.get(name, [])]:
        remove = functools.partial(delete_all, client.store, entries)
        steps.append(Step(f"Remove {len(entries)} cached result(s) of the jobs below", remove))
    unrecorded = old.keys() - planned.untouched
    for job_id in [*sorted(unrecorded - planned.deleted.keys()), *planned.deleted]:
        files = client.job(job_id).files
        size = sum(client.store.list(files.prefix).values())
        if job_id in planned.deleted:
            size += sum(removal.output_sizes(files).values())
            title, apply = (
                f"Delete {_title(job_id, planned.deleted[job_id])} with its outputs",
                delete,
            )
        else:
            title = f"Remove the log, records and commits of {_title(job_id, old[job_id].owner)}"
            if files.has_commits():
                title += ", which can then not be resumed"
            apply = remove_records
        steps.append(Step(f"{title}: {size_text(size)}", functools.partial(apply, job_id)))
        total += size
    if planned.deleted:
        echo(f"{len(planned.deleted)} job(s) lose their outputs. In all, {size_text(total)} go.")
    if planned.forgotten:
        names = format_names(planned.forgotten)
        title = f"Remove the provenance of the jobs that have no output files: {names}"
        steps.append(Step(title, forget))
    gone = planned.forgotten | planned.deleted.keys()
    steps += unused_shards.steps(client, cutoff, gone)
    return steps + unused_files.steps(client.store, cutoff, unrecorded=unrecorded, gone=gone)
