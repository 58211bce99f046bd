"""Read-only queries: find a job, list jobs with their states, and replay a job's log."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.backends.base import Phase, Status
from airflow_provider_kinetic.core.client import Client
from airflow_provider_kinetic.core.config.identity import JOB_ID, no_such_job
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.log_relay import LogRelay, host_prefix
from airflow_provider_kinetic.core.monitor.observer import Summary
from airflow_provider_kinetic.core.monitor.outcome import should_restart
from airflow_provider_kinetic.core.provenance import documents
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, job_ids
from airflow_provider_kinetic.runtime.stores import is_bucket_uri


async def find(client: Client, job_id: str) -> tuple[Job, JobRecord]:
    """Return a job and its latest record.

    Raises ``ConfigurationError`` if the job does not exist or this client cannot watch it.
    """
    if re.fullmatch(JOB_ID, job_id):
        job = client.job(job_id)
        if record := await in_thread(job.files.latest_record):
            if await _runs_elsewhere(client, job, record):
                raise ConfigurationError(
                    f"{job_id} is in {_describe_site(record)}, and this connection does not "
                    f"find it in {client.site.place}; name its connection, or set KINETIC_ZONE, "
                    "KINETIC_CLUSTER or KINETIC_NAMESPACE."
                )
            return job, record
        if provenance := await in_thread(documents.read, job.files):
            raise ConfigurationError(
                f"The log and the result of {job_id} have been pruned. Its outputs are in "
                f"{provenance.output_uri}, and `jobs provenance` says what made them."
            )
    raise no_such_job(job_id, client.store.uri)


def stored_files(client: Client, job_id: str) -> JobFiles:
    """Return the files of a job of which anything is left, even if its records are pruned."""
    if re.fullmatch(JOB_ID, job_id):
        files = JobFiles(client.store, job_id)
        folders = (files.provenance_prefix, files.prefix, files.outputs_prefix)
        if any(client.store.list(folder, 1) for folder in folders):
            return files
    raise no_such_job(job_id, client.store.uri)


async def summaries(client: Client, warn: LogFn, *, with_finished: bool) -> list[Summary]:
    """Return summaries of the site's jobs, newest first.

    Jobs that use another store, and jobs that are running at another site, are left out.
    """
    ids = await client.backend.find(None)
    if with_finished:
        ids |= await in_thread(job_ids, client.store)

    async def summary_of(job: Job) -> Summary | None:
        try:
            record = await in_thread(job.files.latest_record)
            if record is None or await _runs_elsewhere(client, job, record):
                return None
            return await job.observer.summarise(record)
        except UnreadableDocument as error:
            warn(f"Skipping {job.files.job_id}: {error}")
            return None

    results = await asyncio.gather(*(summary_of(client.job(job_id)) for job_id in ids))
    return sorted(filter(None, results), key=lambda summary: -summary.record.submitted_at)


def pruned(store: Store) -> list[JobFiles]:
    """Return the files of each job that has provenance or outputs left, and no records."""
    names = (store.folders("outputs") | store.folders("provenance")) - job_ids(store)
    return [JobFiles(store, name) for name in sorted(names) if re.fullmatch(JOB_ID, name)]


async def _runs_elsewhere(client: Client, job: Job, record: JobRecord) -> bool:
    """Return whether a job may still be running at a site that this client cannot see.

    Such a job looks lost from here, so watching it would wrongly mark it as lost.
    """
    # The store comes first, as the cluster of a job that has ended may be gone.
    outcome = await job.observer.stored_outcome(record)
    if outcome is not None and not should_restart(record, outcome):
        return False
    if record.location and record.location.fingerprint == await client.backend.fingerprint():
        return False
    # An older record has only the text in `place`, which is enough if the store is on this disk.
    is_on_this_disk = record.location is None and not is_bucket_uri(client.site.store)
    if is_on_this_disk and record.place in (None, client.site.place):
        return False
    if await client.backend.has_attempt(record):
        return False
    return (await job.observer.expected_outcome(record, Status(Phase.ENDED))).failure is not None


def _describe_site(record: JobRecord) -> str:
    location = record.location
    if location and location.target == "gke":
        return f"{record.place} ({location.project}, {location.zone})"
    if location and location.kubernetes_conn_id:
        return f"{record.place} of the Kubernetes connection {location.kubernetes_conn_id!r}"
    return record.place or "another place"


async def replay(job: Job, record: JobRecord, emit: Callable[[str], None], *, last: int) -> None:
    """Send the stored log of attempts 1 to ``last`` to ``emit``."""
    for attempt in range(1, last + 1):
        # Attempts on different accelerators may have different host counts.
        own = await in_thread(job.files.record, attempt) or replace(record, attempt=attempt)
        relay = LogRelay(job.backend, job.files, own, None, emit)
        await relay.finish()


def tail(
    job: Job, record: JobRecord, hosts: Iterable[int], count: int, emit: Callable[[str], None]
) -> list[int]:
    """Send the last ``count`` stored lines of each of some hosts to ``emit``.

    Return how many lines each has stored in the latest attempt, at the index of its number.
    """
    totals = [0] * record.hosts
    for host in hosts:
        totals += [0] * (host + 1 - len(totals))
        lines, totals[host] = job.files.last_log_lines(record.attempt, host, count)
        for attempt in range(record.attempt - 1, 0, -1):
            if len(lines) < count:
                lines[:0] = job.files.last_log_lines(attempt, host, count - len(lines))[0]
        for line in lines:
            emit(host_prefix(host, record) + line)
    return totals
