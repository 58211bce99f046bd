"""The sweeper's main loop. It handles only jobs that this Airflow's own tasks have claimed."""

from __future__ import annotations

import asyncio
import logging
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from airflow_provider_kinetic.airflow_support import connections, secret_lookup, task_state
from airflow_provider_kinetic.airflow_support.credentials import cached_client
from airflow_provider_kinetic.core.aio import in_thread, run_blocking
from airflow_provider_kinetic.core.config.identity import JOB_ID
from airflow_provider_kinetic.sweeper import database
from airflow_provider_kinetic.sweeper.database import Claim, TaskKey

if TYPE_CHECKING:
    from airflow_provider_kinetic.core.client import Client

log = logging.getLogger(__name__)

# The intervals, delays and timeouts below are in seconds.
SWEEP_INTERVAL = 3.0
# Lets the task's own worker or trigger stop the job first, since they can write to the task's log.
FIRST_STOP_DELAY = 10.0
# A worker that is being killed may still submit the job after the first stop.
SECOND_STOP_DELAY = 45.0
STOP_TIMEOUT = 30.0
RETRY_DELAY = 30.0
# How long to keep retrying a job that cannot be checked.
GIVE_UP_AFTER = 6 * 3600.0
# How old the claims may be that a triggerer reads when it starts.
BACKLOG = timedelta(days=30)
# How far each query reaches back before the last one. A claim is committed a little after its
# timestamp, which also comes from another machine's clock.
_OVERLAP = timedelta(minutes=1)
# Deletes the commits that were too many for a job's result to wait for.
_deleter = ThreadPoolExecutor(1, "kinetic-delete")


@dataclass
class _Orphan:
    """A job whose task no longer waits for it. Most such jobs have already ended."""

    claim: Claim
    # Monotonic times: when the job was found orphaned, and when to try to stop it next.
    since: float
    due_at: float
    # Whether the task had ended before this sweeper started.
    is_backlog: bool
    stops_left: int = 2
    has_failed: bool = False


class Sweeper:
    """Tracks the tasks that have a job, and stops a job once its task ends or is cleared."""

    def __init__(self) -> None:
        self._is_first_sweep = True
        self._read_until = datetime.now(UTC) - BACKLOG
        # The claims in the last query's result, so that overlapping queries handle each one once.
        self._last_read: set[tuple[str, datetime]] = set()
        self._claims: dict[TaskKey, Claim] = {}
        self._orphans: list[_Orphan] = []

    def run(self) -> None:
        """Sweep forever."""
        secret_lookup.use_airflows_database()  # Before Airflow 3.3, a triggerer is not so marked.
        while True:
            try:
                self.sweep()
            except Exception:
                log.exception("Looking for abandoned Kinetic jobs failed, and will be tried again")
                time.sleep(RETRY_DELAY)
            time.sleep(SWEEP_INTERVAL)

    def sweep(self) -> None:
        """Read new claims, find orphaned jobs, and stop those that are due."""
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
            if (claim.pointer.job_id, claim.saved_at) not in self._last_read:
                previous = self._claims.get(claim.task)
                if previous and previous.pointer.job_id != claim.pointer.job_id:
                    self._add_orphan(previous)
                self._claims[claim.task] = claim
        self._last_read = {(claim.pointer.job_id, claim.saved_at) for claim in claims}
        self._read_until = now

    def _find_orphans(self) -> None:
        if not self._claims:
            return
        unfinished = database.unfinished_tasks({task.dag_id for task in self._claims})
        for task, claim in list(self._claims.items()):
            # Detect a clear by max_tries. A task can also have no state because its scheduler died.
            if task not in unfinished or claim.pointer.generation not in (None, unfinished[task]):
                self._add_orphan(self._claims.pop(task))

    def _add_orphan(self, claim: Claim) -> None:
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
        """Stop orphans that share a connection and its overrides."""
        pointer = orphans[0].claim.pointer
        backlog = [orphan for orphan in orphans if orphan.is_backlog]
        try:
            async with asyncio.timeout(STOP_TIMEOUT):
                conn = await in_thread(connections.read, pointer.conn_id, pointer.overrides)
                client = await in_thread(cached_client, conn.site)
                # One request finds which jobs of the whole backlog still exist.
                live = await client.backend.find(None) if backlog else set()
        except Exception as error:
            _retry_later(orphans, error)
            return
        for orphan in backlog:
            if orphan.claim.pointer.job_id not in live:
                orphan.stops_left = 0
        await asyncio.gather(*(_stop(client, orphan) for orphan in orphans if orphan.stops_left))


async def _stop(client: Client, orphan: _Orphan) -> None:
    """Try once to stop an orphan, and schedule the next try if one is needed."""
    try:
        async with asyncio.timeout(STOP_TIMEOUT):
            has_succeeded = await _stop_job(client, orphan.claim)
    except Exception as error:
        _retry_later([orphan], error)
    else:
        orphan.stops_left = 0 if has_succeeded else orphan.stops_left - 1
        orphan.due_at = time.monotonic() + SECOND_STOP_DELAY


async def _stop_job(client: Client, claim: Claim) -> bool:
    """Stop the job if anything is left of it, and return whether it had succeeded."""
    job_id = claim.pointer.job_id
    files = client.job(job_id).files
    record = await in_thread(files.latest_record)
    # An edited XCom must not stop the job of another task.
    if record is None or TaskKey.of(record.owner) != claim.task:
        return False
    job = (await client.locate(job_id)).job(job_id)
    outcome = await in_thread(files.outcome, record.attempt)
    has_succeeded = outcome is not None and outcome.failure is None
    if has_succeeded and not record.origin:
        _deleter.submit(job.delete_commits, record)
    if await job.backend.has_attempt(record):
        log.info("Stopping %s: its task %s no longer waits for it", job_id, tuple(claim.task))
    elif has_succeeded:
        return True
    # Stop even a job that is gone: whoever stopped it may have died before copying its last commit.
    why = task_state.stop_reason(await in_thread(database.state_of, claim))
    await job.stop(why, log=log.info)
    return has_succeeded


def _retry_later(orphans: list[_Orphan], error: Exception) -> None:
    """Reschedule orphans with backoff after an error, and log only their first failure."""
    now = time.monotonic()
    if not all(orphan.has_failed for orphan in orphans):
        conn_id = orphans[0].claim.pointer.conn_id
        log.warning("Jobs of the connection %r cannot be checked for now: %r", conn_id, error)
    for orphan in orphans:
        orphan.has_failed = True
        orphan.due_at = now + max(RETRY_DELAY, (now - orphan.since) / 10)
        if now - orphan.since > GIVE_UP_AFTER:
            orphan.stops_left = 0
