"""Stops orphans: the jobs whose task no longer waits for them.

An orphan is removed through its backend alone, and its stop is recorded when the store answers.
Each step is retried by itself, so an outage of one service holds up nothing that needs the other.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from airflow_provider_kinetic.airflow_support import connections, task_state
from airflow_provider_kinetic.airflow_support.credentials import cached_client
from airflow_provider_kinetic.core.aio import (
    ends_within,
    in_background,
    in_reserved_thread,
    in_thread,
)
from airflow_provider_kinetic.sweeper import database
from airflow_provider_kinetic.sweeper.database import Claim, TaskKey

if TYPE_CHECKING:
    from airflow_provider_kinetic.core.client import Client
    from airflow_provider_kinetic.runtime.contract.protocol import Failure, JobRecord

T = TypeVar("T")

log = logging.getLogger(__name__)

# The delays and timeouts below are in seconds.
# Lets the task's own worker or trigger go first, since they can write to the task's log.
OWN_WATCHER_DELAY = 10.0
# A worker that is being killed may still submit the job after the first stop.
SECOND_STOP_DELAY = 45.0
RETRY_DELAY = 10.0
# How long to keep retrying a step.
GIVE_UP_AFTER = 6 * 3600.0
# Deletes the commits that were too many for a job's result to wait for.
_deleter = ThreadPoolExecutor(1, "kinetic-delete")


def begin_stopping(claims: list[Claim], backlog: set[str]) -> None:
    """Stop the claims' jobs in the background.

    :param backlog: The ids of the jobs to leave alone if their backend no longer has them.
    """
    by_connection = defaultdict(list)
    for claim in claims:
        by_connection[repr((claim.pointer.conn_id, claim.pointer.overrides))].append(claim)
    for at_one_site in by_connection.values():
        in_background(_stop_at_one_site(at_one_site, backlog))


async def _stop_at_one_site(claims: list[Claim], backlog: set[str]) -> None:
    """Stop orphans that share a connection and its overrides."""
    pointer = claims[0].pointer

    async def find() -> list[_Orphan]:
        conn = await in_reserved_thread(connections.read, pointer.conn_id, pointer.overrides)
        client = await in_reserved_thread(cached_client, conn.site)
        # One request finds which jobs of the whole backlog still exist.
        gone = backlog - await client.backend.find(None) if backlog else set()
        return [_Orphan(client, claim) for claim in claims if claim.pointer.job_id not in gone]

    await asyncio.sleep(OWN_WATCHER_DELAY)
    found = await _persist(find, f"Jobs of the connection {pointer.conn_id!r} cannot be checked")
    await asyncio.gather(*(orphan.stop() for orphan in found or ()))


@dataclass
class _Orphan:
    """One orphan, and what has been learned of it."""

    client: Client
    claim: Claim
    # The job's output location, if the backend still had the job.
    output_uri: str | None = None
    has_succeeded: bool = False

    @property
    def job_id(self) -> str:
        return self.claim.pointer.job_id

    async def stop(self) -> None:
        """Remove the job and record its stop, and then once more unless it had succeeded."""
        removing = asyncio.create_task(self._remove())
        await ends_within(OWN_WATCHER_DELAY, removing)
        recording = asyncio.create_task(self._record())
        await asyncio.sleep(SECOND_STOP_DELAY)
        await removing
        if not self.has_succeeded:
            await self._remove()
        await recording
        if not self.has_succeeded:
            await self._record()

    async def _remove(self) -> None:
        async def remove() -> None:
            owner = (await self.client.backend.owners(self.job_id)).get(self.job_id)
            if owner and self._is_own(owner.fields):
                task = tuple(self.claim.task)
                log.info("Stopping %s: its task %s no longer waits for it", self.job_id, task)
                self.output_uri = await self.client.job(self.job_id).remove(await self._reason())

        await _persist(remove, f"{self.job_id} cannot be looked for")

    async def _record(self) -> None:
        async def record_stop() -> None:
            job = self.client.job(self.job_id)
            record = await in_thread(job.files.latest_record)
            if record is None or not self._is_own(record.owner):
                return
            outcome = await job.observer.outcome(record)
            self.has_succeeded = outcome is not None and outcome.failure is None
            if self.has_succeeded and not record.origin:
                _deleter.submit(job.delete_commits, record)
            located = await self.client.locate(self.job_id)
            if self.has_succeeded and located is self.client:
                return
            owner = (await located.backend.owners(self.job_id)).get(self.job_id)
            if owner and owner.fields and not self._is_own(owner.fields):
                return
            job, why = located.job(self.job_id), await self._reason()
            if owner:  # Only its record could say where it is, or whose.
                self.output_uri = await job.remove(why)
            # The task's own watcher may have been waiting for the store too.
            await asyncio.sleep(OWN_WATCHER_DELAY)
            # Even for a job that was gone: whoever removed it may have got no further.
            await job.record_stop(why, self.output_uri or self._named_output_uri(record), log.info)

        await _persist(record_stop, f"The stop of {self.job_id} cannot be recorded")

    def _is_own(self, owner: dict[str, str]) -> bool:
        """Return whether a job is the claiming task's. An edited XCom must not stop another's."""
        return TaskKey.of(owner) == self.claim.task

    def _named_output_uri(self, record: JobRecord) -> str | None:
        """Return the record's output location, if the task's XCom vouches for it."""
        is_named = record.output_uri == (self.claim.pointer.output_dir or "").rstrip("/")
        may_open = self.client.backend.capabilities.may_open(record.output_uri)
        return record.output_uri if is_named and may_open else None

    async def _reason(self) -> Failure:
        return task_state.stop_reason(await in_reserved_thread(database.state_of, self.claim))


async def _persist(step: Callable[[], Awaitable[T]], problem: str) -> T | None:
    """Retry a step with backoff, and log only its first error. Return None if it never succeeds."""
    began, has_failed = time.monotonic(), False
    while (elapsed := time.monotonic() - began) < GIVE_UP_AFTER:
        try:
            return await step()
        except Exception as error:
            if not has_failed:
                log.warning("%s for now: %r", problem, error)
            has_failed = True
        await asyncio.sleep(max(RETRY_DELAY, elapsed / 10))
    return None
