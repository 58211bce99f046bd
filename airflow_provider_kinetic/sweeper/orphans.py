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

from airflow_provider_kinetic.airflow_support import task_state
from airflow_provider_kinetic.airflow_support.credentials import cached_client
from airflow_provider_kinetic.core.aio import (
    ends_within,
    in_background,
    in_reserved_thread,
    in_thread,
)
from airflow_provider_kinetic.exceptions import ConfigurationError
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

_Settle = Callable[[Claim], None]


def begin_stopping(claims: list[Claim], backlog: set[str], settle: _Settle) -> None:
    """Stop the claims' jobs in the background.

    :param backlog: The ids of the jobs to leave alone if their backend no longer has them.
    :param settle: Is told of each claim whose job needs nothing more.
    """
    by_connection = defaultdict(list)
    for claim in claims:
        by_connection[claim.team, claim.pointer.address].append(claim)
    for at_one_site in by_connection.values():
        in_background(_stop_at_one_site(at_one_site, backlog, settle))


async def _stop_at_one_site(claims: list[Claim], backlog: set[str], settle: _Settle) -> None:
    """Stop orphans that share a team, a connection, its overrides and a store."""
    pointer = claims[0].pointer

    async def connect() -> tuple[Client, set[str]]:
        site = (await in_reserved_thread(pointer.read_connection, claims[0].team)).site
        if pointer.store not in (None, site.store):
            moved = f"The connection's store is now {site.store}, and was {pointer.store!r}."
            if site.is_local:  # Only its own store knows of a local job.
                raise ConfigurationError(moved)
            log.warning("%s So %s can be stopped, but not recorded as stopped.", moved, named)
        client = await in_reserved_thread(cached_client, site)
        # One request finds which jobs of the whole backlog still exist.
        return client, backlog - await client.backend.find(None) if backlog else set()

    async def stop(claim: Claim) -> None:
        if claim.pointer.job_id in gone or await _Orphan(client, claim).stop():
            settle(claim)

    named = pointer.job_id + (f" and {len(claims) - 1} more" if len(claims) > 1 else "")
    await asyncio.sleep(OWN_WATCHER_DELAY)
    if found := await _persist(connect, f"{named} may still run, and cannot be checked", claims[0]):
        client, gone = found
        await asyncio.gather(*map(stop, claims))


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

    async def stop(self) -> bool:
        """Remove the job and record its stop, and then once more unless it had succeeded.

        Return False if a step was given up.
        """
        removing = asyncio.create_task(self._remove())
        await ends_within(OWN_WATCHER_DELAY, removing)
        recording = asyncio.create_task(self._record())
        await asyncio.sleep(SECOND_STOP_DELAY)
        is_removed = await removing
        if not self.has_succeeded:
            is_removed = await self._remove()
        is_recorded = await recording
        if not self.has_succeeded:
            is_recorded = await self._record()
        return is_removed and is_recorded

    async def _remove(self) -> bool:
        async def remove() -> bool:
            owner = (await self.client.backend.owners(self.job_id)).get(self.job_id)
            if owner and self._is_own(owner.fields):
                task = tuple(self.claim.task)
                log.info("Stopping %s: its task %s no longer waits for it", self.job_id, task)
                self.output_uri = await self.client.job(self.job_id).remove(await self._reason())
            return True

        problem = f"{self.job_id} may still run, and cannot be looked for"
        return bool(await _persist(remove, problem, self.claim))

    async def _record(self) -> bool:
        async def record_stop() -> bool:
            job = self.client.job(self.job_id)
            record = await in_thread(job.files.latest_record)
            if record is None or not self._is_own(record.owner):
                return True
            outcome = await job.observer.outcome(record)
            self.has_succeeded = outcome is not None and outcome.failure is None
            if self.has_succeeded and not record.origin:
                _deleter.submit(job.delete_commits, record)
            located = await self.client.locate(self.job_id)
            if self.has_succeeded and located is self.client:
                return True
            owner = (await located.backend.owners(self.job_id)).get(self.job_id)
            if owner and owner.fields and not self._is_own(owner.fields):
                return True
            job, why = located.job(self.job_id), await self._reason()
            if owner:  # Only its record could say where it is, or whose.
                self.output_uri = await job.remove(why)
            # The task's own watcher may have been waiting for the store too.
            await asyncio.sleep(OWN_WATCHER_DELAY)
            # Even for a job that was gone: whoever removed it may have got no further.
            await job.record_stop(why, self.output_uri or self._named_output_uri(record), log.info)
            return True

        problem = f"The stop of {self.job_id} cannot be recorded"
        return bool(await _persist(record_stop, problem, self.claim))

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


async def _persist(step: Callable[[], Awaitable[T]], problem: str, claim: Claim) -> T | None:
    """Retry a step with backoff, and log only its first error. Return None if it never succeeds."""
    began, has_failed = time.monotonic(), False
    while (elapsed := time.monotonic() - began) < GIVE_UP_AFTER:
        try:
            return await step()
        except Exception as error:
            if not has_failed:
                log.warning("%s for now: %r %s", problem, error, _remedy(claim))
            has_failed = True
        await asyncio.sleep(max(RETRY_DELAY, elapsed / 10))
    log.warning("%s until this triggerer restarts. %s", problem, _remedy(claim))
    return None


def _remedy(claim: Claim) -> str:
    flags = f"--conn-id {claim.pointer.conn_id!r}"
    if claim.team:
        flags += f" --team-name {claim.team}"
    return (
        "Unless that is an outage, give the triggerers the connections that workers have, or run "
        f"this where those are: airflow kinetic jobs prune {flags}"
    )
