"""The sweeper's loop. It knows only the jobs that this Airflow's own tasks have claimed."""

from __future__ import annotations

import asyncio
import functools
import logging
import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from airflow_provider_kinetic.airflow_support import connections
from airflow_provider_kinetic.airflow_support.credentials import ConnectionCredentials
from airflow_provider_kinetic.core.aio import in_thread, run_blocking
from airflow_provider_kinetic.core.config.identity import JOB_ID
from airflow_provider_kinetic.sweeper import database
from airflow_provider_kinetic.sweeper.database import Claim, TaskKey

if TYPE_CHECKING:
    from airflow_provider_kinetic.core.client import Client
    from airflow_provider_kinetic.core.config.connection import Site

log = logging.getLogger(__name__)

SWEEP_INTERVAL = 3.0
# The task's own worker or trigger goes first, as it can say so in the task's log.
FIRST_STOP_DELAY = 10.0
# A worker that is being killed may still submit the job after the first stop.
SECOND_STOP_DELAY = 45.0
STOP_TIMEOUT = 30.0
RETRY_DELAY = 30.0
GIVE_UP_AFTER = 6 * 3600.0
# How far back a triggerer looks when it starts.
BACKLOG = timedelta(days=30)
# A claim shows in the database a little after its timestamp, which comes from another clock.
_OVERLAP = timedelta(minutes=1)


@dataclass
class _Orphan:
    """A job whose task no longer waits for it. Most have ended by themselves."""

    claim: Claim
    since: float
    due_at: float
    # Whether its task had ended before this sweeper started.
    is_backlog: bool
    stops_left: int = 2
    has_failed: bool = False


class Sweeper:
    """Follows the tasks that have a job, and stops the job of each that gives it up."""

    def __init__(self) -> None:
        self._is_first_sweep = True
        self._read_until = datetime.now(UTC) - BACKLOG
        self._recent: set[tuple[str, datetime]] = set()
        self._waiting: dict[TaskKey, Claim] = {}
        self._orphans: list[_Orphan] = []

    def run(self) -> None:
        while True:
            try:
                self.sweep()
            except Exception:
                log.exception("Looking for abandoned Kinetic jobs failed, and will be tried again")
                time.sleep(RETRY_DELAY)
            time.sleep(SWEEP_INTERVAL)

    def sweep(self) -> None:
        self._read_claims()
        self._find_orphans()
        self._is_first_sweep = False
        if due := [orphan for orphan in self._orphans if orphan.due_at <= time.monotonic()]:
            run_blocking(self._stop_all(due))
            self._orphans = [orphan for orphan in self._orphans if orphan.stops_left]

    def _read_claims(self) -> None:
        now = datetime.now(UTC)
        claims = database.claims_since(self._read_until - _OVERLAP)
        for claim in claims:
            if (claim.pointer.job_id, claim.saved_at) not in self._recent:
                former = self._waiting.get(claim.task)
                if former and former.pointer.job_id != claim.pointer.job_id:
                    self._give_up(former)
                self._waiting[claim.task] = claim
        self._recent = {(claim.pointer.job_id, claim.saved_at) for claim in claims}
        self._read_until = now

    def _find_orphans(self) -> None:
        if not self._waiting:
            return
        unfinished = database.unfinished_tasks({task.dag_id for task in self._waiting})
        for task, claim in list(self._waiting.items()):
            # A task with no state may only have lost its scheduler, so a clear is told by this.
            if task not in unfinished or claim.pointer.generation not in (None, unfinished[task]):
                self._give_up(self._waiting.pop(task))

    def _give_up(self, claim: Claim) -> None:
        if re.fullmatch(JOB_ID, claim.pointer.job_id):
            now = time.monotonic()
            # A worker may still be submitting a job that it claimed shortly before.
            is_backlog = self._is_first_sweep and claim.saved_at < self._read_until - _OVERLAP
            self._orphans.append(_Orphan(claim, now, now + FIRST_STOP_DELAY, is_backlog))

    async def _stop_all(self, orphans: list[_Orphan]) -> None:
        by_connection: dict[object, list[_Orphan]] = {}
        for orphan in orphans:
            pointer = orphan.claim.pointer
            by_connection.setdefault(repr((pointer.conn_id, pointer.overrides)), []).append(orphan)
        await asyncio.gather(*map(self._stop_at_one_site, by_connection.values()))

    async def _stop_at_one_site(self, orphans: list[_Orphan]) -> None:
        pointer = orphans[0].claim.pointer
        backlog = [each for each in orphans if each.is_backlog]
        try:
            async with asyncio.timeout(STOP_TIMEOUT):
                profile = await in_thread(connections.read, pointer.conn_id, pointer.overrides)
                client = await in_thread(_client, profile.site)
                # One request tells which of a month's jobs are still there.
                live = await client.backend.find(None) if backlog else set()
        except Exception as error:
            _retry_later(orphans, error)
            return
        for orphan in backlog:
            if orphan.claim.pointer.job_id not in live:
                orphan.stops_left = 0
        await asyncio.gather(*(_stop(client, each) for each in orphans if each.stops_left))


async def _stop(client: Client, orphan: _Orphan) -> None:
    try:
        async with asyncio.timeout(STOP_TIMEOUT):
            has_succeeded = await _stop_job(client, orphan.claim)
    except Exception as error:
        _retry_later([orphan], error)
    else:
        orphan.stops_left = 0 if has_succeeded else orphan.stops_left - 1
        orphan.due_at = time.monotonic() + SECOND_STOP_DELAY


async def _stop_job(client: Client, claim: Claim) -> bool:
    """Stop the job if anything is left of it, and say whether it had succeeded."""
    job_id = claim.pointer.job_id
    files = client.job(job_id).files
    record = await in_thread(files.latest_record)
    # An edited XCom must not stop the job of another task.
    if record is None or TaskKey.of(record.owner) != claim.task:
        return False
    job = (await client.locate(job_id)).job(job_id)
    outcome = await in_thread(files.outcome, record.attempt)
    has_succeeded = outcome is not None and outcome.failure is None
    if await job.backend.holds(record):
        log.info("Stopping %s: its task %s no longer waits for it", job_id, tuple(claim.task))
    elif has_succeeded:
        return True
    # Also one that is gone: whoever stopped it may have died before copying its last commit.
    await job.stop(log=log.info)
    return has_succeeded


def _retry_later(orphans: list[_Orphan], error: Exception) -> None:
    now = time.monotonic()
    if not all(orphan.has_failed for orphan in orphans):
        conn_id = orphans[0].claim.pointer.conn_id
        log.warning("Jobs of the connection %r cannot be checked for now: %r", conn_id, error)
    for orphan in orphans:
        orphan.has_failed = True
        orphan.due_at = now + max(RETRY_DELAY, (now - orphan.since) / 10)
        if now - orphan.since > GIVE_UP_AFTER:
            orphan.stops_left = 0


@functools.lru_cache(32)
def _client(site: Site) -> Client:
    # Imported here, so that a triggerer that has no jobs does not pay for it.
    from airflow_provider_kinetic.core.client import Client

    return Client.connect(site, ConnectionCredentials())
