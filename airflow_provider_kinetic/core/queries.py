"""Looking at jobs without changing anything."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.backends.base import Phase, Status
from airflow_provider_kinetic.core.client import Client
from airflow_provider_kinetic.core.config.identity import JOB_ID
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.log_relay import LogRelay
from airflow_provider_kinetic.core.monitor.outcome import should_restart, state_of
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store_layout import job_ids
from airflow_provider_kinetic.runtime.stores import is_bucket_uri

FINAL_STATES = ("success", "failed", "stopped")


@dataclass(frozen=True)
class Summary:
    record: JobRecord
    # waiting, running, preempted (and due to restart), or one of FINAL_STATES.
    state: str
    reason: str = ""


async def find(client: Client, job_id: str) -> tuple[Job, JobRecord]:
    if re.fullmatch(JOB_ID, job_id):
        job = client.job(job_id)
        if record := await in_thread(job.files.latest_record):
            if await _is_out_of_sight(client, job, record):
                raise ConfigurationError(
                    f"{job_id} is in {_describe_location(record)}, and this connection does not "
                    f"find it in {client.site.place}; name its connection, or set KINETIC_ZONE, "
                    "KINETIC_CLUSTER or KINETIC_NAMESPACE."
                )
            return job, record
    raise ConfigurationError(
        f"There is no job {job_id[:80]!r} in {client.store.uri}; check the connection, and see the "
        "ids with: airflow kinetic jobs list --all"
    )


async def summarise(job: Job, record: JobRecord) -> Summary:
    if (outcome := await job.observer.outcome(record)) is None:
        if (status := await job.observer.status(record)).phase is not Phase.ENDED:
            return Summary(record, status.phase.name.lower(), status.reason)
        if reason := await job.observer.why_not_submitted(record):
            return Summary(record, "waiting", reason)
        likely = await job.observer.expected_outcome(record, status)
        # A watcher may have settled and removed it meanwhile.
        outcome = await job.observer.outcome(record) or likely
    return Summary(
        record, state_of(record, outcome), outcome.failure.message if outcome.failure else ""
    )


async def summaries(client: Client, warn: LogFn, *, with_finished: bool) -> list[Summary]:
    """Return the newest first. Jobs of another store, and live ones elsewhere, are left out."""
    ids = await client.backend.find(None)
    if with_finished:
        ids |= await in_thread(job_ids, client.store)

    async def look(job: Job) -> Summary | None:
        try:
            record = await in_thread(job.files.latest_record)
            if record is None or await _is_out_of_sight(client, job, record):
                return None
            return await summarise(job, record)
        except UnreadableDocument as error:
            warn(f"Skipping {job.files.job_id}: {error}")
            return None

    found = filter(None, await asyncio.gather(*(look(client.job(job_id)) for job_id in ids)))
    return sorted(found, key=lambda summary: -summary.record.submitted_at)


async def _is_out_of_sight(client: Client, job: Job, record: JobRecord) -> bool:
    """From elsewhere a live job looks like a lost one, and following it would settle it as that."""
    if record.location and record.location.fingerprint == await client.backend.fingerprint():
        return False
    outcome = await job.observer.outcome(record)
    if outcome is not None and not should_restart(record, outcome):
        return False
    # A record with no location has only its words, which can be trusted for a store on this disk.
    is_on_this_disk = record.location is None and not is_bucket_uri(client.site.store)
    if is_on_this_disk and record.place in (None, client.site.place):
        return False
    if await client.backend.holds(record):
        return False
    return (await job.observer.expected_outcome(record, Status(Phase.ENDED))).failure is not None


def _describe_location(record: JobRecord) -> str:
    location = record.location
    if location and location.target == "gke":
        return f"{record.place} ({location.project}, {location.zone})"
    if location and location.kubernetes_conn_id:
        return f"{record.place} of the Kubernetes connection {location.kubernetes_conn_id!r}"
    return record.place or "another place"


async def replay(job: Job, record: JobRecord, emit: Callable[[str], None], *, last: int) -> None:
    """Pass on the stored log of each attempt up to ``last``."""
    for attempt in range(1, last + 1):
        await LogRelay(
            job.backend, job.files, replace(record, attempt=attempt), None, emit
        ).finish()
