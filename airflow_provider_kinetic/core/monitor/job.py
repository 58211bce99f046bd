"""The one state machine that blocking and deferred runs share.

Its state is in the store and the backend and each step can be repeated, so any number of watchers
may come and go at any point.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import TypeVar

from airflow_provider_kinetic.core.aio import in_thread, ride_out
from airflow_provider_kinetic.core.backends.base import Backend, Phase, QuotaInUse, Status
from airflow_provider_kinetic.core.images.base import Builder
from airflow_provider_kinetic.core.images.build_log import follow
from airflow_provider_kinetic.core.monitor import last_commit
from airflow_provider_kinetic.core.monitor.listener import Listener, ignore
from airflow_provider_kinetic.core.monitor.log_relay import LogRelay
from airflow_provider_kinetic.core.monitor.outcome import (
    STOPPED,
    decide_outcome,
    no_capacity,
    restarts,
)
from airflow_provider_kinetic.core.monitor.status_recorder import StatusRecorder
from airflow_provider_kinetic.exceptions import CapacityTimeout, KineticError
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import TIMED_OUT, Failure, JobRecord, Result
from airflow_provider_kinetic.runtime.contract.retry import REFUSAL_PATIENCE, LogFn, Unavailable
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.stores import GcsClient, Store, open_store
from airflow_provider_kinetic.runtime.stores.transfer import delete_all

T = TypeVar("T")

# After a crash, the last lines are in the stream alone.
LOG_DRAIN_TIMEOUT = 3.0
# How long an outage may delay starting or stopping a job. Waiting for one never gives up.
OUTAGE_PATIENCE = 600.0
TIDYING_PATIENCE = 30.0
# A worker that is told to stop has five seconds left.
_STOP_RECORD_SECONDS = 2.0
_SUBMISSION_POLL_SECONDS = 2.0


@dataclass(frozen=True)
class Job:
    files: JobFiles
    backend: Backend
    # Called only for a job whose image is being built. It may block.
    builder: Callable[[], Builder] | None = None
    # Opens an output location outside the store.
    service: GcsClient | None = None

    async def wait(
        self, listener: Listener, reader: str | None, deadline: float | None = None
    ) -> Result:
        """Pass on the log until the job ends, free what it held, and return how it ended.

        A ``reader`` that waits again gets the log from where it left off. None gets it all.
        """

        def surely(action: Callable[..., Awaitable[T]], *args: object) -> Awaitable[T]:
            return ride_out(lambda: action(*args), listener.note, refusal=REFUSAL_PATIENCE)

        async def tidy_up(action: Callable[..., Awaitable[T]], *args: object) -> T | None:
            try:
                return await ride_out(
                    lambda: action(*args), listener.note, refusal=TIDYING_PATIENCE
                )
            except KineticError as error:  # No reason to lose an outcome.
                listener.note(f"The job has ended, and tidying up after it failed: {error}")
                return None

        record = await surely(self._latest)
        # To an onlooker, a job that its worker is still submitting looks like one that was lost.
        if reader is None:
            await surely(self._await_submission, record)
        outcome: Result | None
        while True:
            await in_thread(listener.attempt, record)
            relay = LogRelay(
                self.backend, self.files, record, reader, listener.line, listener.pacer
            )
            await surely(relay.load_cursor)
            try:
                if (outcome := await surely(in_thread, self.files.outcome, record.attempt)) is None:
                    await surely(self._revive, record)
                    # Whoever stops the job may have done so just before it was revived.
                    outcome = await surely(in_thread, self.files.outcome, record.attempt)
                if outcome is None:
                    status = await surely(self.await_image, record, listener, reader, deadline)
                    if status.phase is not Phase.ENDED:
                        status = await self._watch(record, status, relay, listener, deadline)
                    outcome = await surely(self.settle, record, status)
                    if outcome.failure and outcome.failure == status.failure and status.has_log:
                        await relay.drain(LOG_DRAIN_TIMEOUT)
                outputs = None
                if not restarts(record, outcome):
                    outputs = await tidy_up(self._release, record, outcome)
                await tidy_up(relay.finish)
            finally:
                await relay.close()
            if outcome.failure is None:
                await in_thread(self._discard_copies, record)
                if outcome.value is None and record.hosts > 1:
                    await tidy_up(self._note_other_values, record, listener.note)
                return outcome
            if not restarts(record, outcome):
                await tidy_up(
                    in_thread, last_commit.export, self.files, record, outputs, listener.note
                )
                return outcome
            record = await surely(self._advance, record)
            listener.note(
                f"Restart {record.preemptions} of {record.max_preemptions}: {record.job_id} was "
                f"preempted ({outcome.failure.message})"
            )

    async def status(self, record: JobRecord) -> Status:
        async with aclosing(self.backend.watch(record)) as statuses:
            status = await anext(statuses)
        if status.phase is Phase.UNKNOWN:
            raise Unavailable(status.reason)
        return status

    async def why_not_submitted(self, record: JobRecord) -> str:
        """Return why a worker is still trying to submit the attempt, or '' if none is."""
        seen = await in_thread(self.files.scheduling_status, record.attempt)
        return seen.reason if seen.submitting_until > time.time() else ""

    async def failure_so_far(self, record: JobRecord) -> Failure | None:
        """Return why an attempt failed for good, or None if the job goes on or has succeeded."""
        if (outcome := await in_thread(self.files.outcome, record.attempt)) is None:
            await self._revive(record)
            if (status := await self.status(record)).phase is not Phase.ENDED:
                return None
            outcome = await self.settle(record, status)
        return None if restarts(record, outcome) else outcome.failure

    async def stop(
        self, why: Failure = STOPPED, patience_with_refusal: float = 0, log: LogFn = ignore
    ) -> None:
        """End the job, unless it has ended. Once a user has stopped it, its id is not reused."""

        async def record_the_stop() -> tuple[JobRecord, Result] | None:
            record = await in_thread(self.files.latest_record)
            while record:
                outcome = await self.settle(record, Status(Phase.ENDED, failure=why))
                if not restarts(record, outcome):
                    return record, outcome
                record = await self._advance(record)
            return None

        async def stop() -> None:
            # Recorded first, so that other watchers learn why the job went; but not at any price.
            recording = asyncio.ensure_future(record_the_stop())
            try:
                await asyncio.wait([recording], timeout=_STOP_RECORD_SECONDS)
                if not recording.done() or recording.exception():
                    await self.backend.cancel_all(self.files.job_id)
                ended = await recording
            except UnreadableDocument as error:
                log(str(error))
                ended = None
            finally:
                recording.cancel()
            outputs = await self._release(*ended) if ended else None
            # An attempt that was given up may still be there too.
            await self.backend.cancel_all(self.files.job_id)
            if ended and ended[1].failure:
                try:
                    await in_thread(last_commit.export, self.files, ended[0], outputs, log)
                except KineticError as error:
                    log(f"The job has stopped, and its last commit could not be copied: {error}")

        await ride_out(stop, ignore, OUTAGE_PATIENCE, patience_with_refusal)

    async def settle(self, record: JobRecord, status: Status) -> Result:
        return await in_thread(self.files.settle, record.attempt, await self.judge(record, status))

    async def judge(self, record: JobRecord, status: Status) -> Result:
        """Return how an attempt that has ended would be settled now."""
        results = await asyncio.gather(
            *(in_thread(self.files.result, record.attempt, host) for host in range(record.hosts))
        )
        return decide_outcome(record, results, status)

    async def _await_submission(self, record: JobRecord) -> None:
        while await self.why_not_submitted(record):  # noqa: ASYNC110 - a store sends no events
            await asyncio.sleep(_SUBMISSION_POLL_SECONDS)

    async def _latest(self) -> JobRecord:
        if (record := await in_thread(self.files.latest_record)) is None:
            raise KineticError(
                f"The store {self.files.store.uri} has no job {self.files.job_id}; a local job can "
                "be watched only from its own machine, so set deferrable=False if this is another."
            )
        return record

    async def _advance(self, record: JobRecord) -> JobRecord:
        """Record the next attempt. Whoever takes it up makes it real, with ``_revive``."""
        following = record.restarted(time.time())
        await in_thread(self.files.write_record, following)
        return following

    async def _revive(self, record: JobRecord) -> None:
        if not record.preemptions:
            return
        try:
            await self.backend.restart(record)
        except QuotaInUse as error:
            if not (timeout := quota_timeout(record, error)):
                raise
            await self.settle(record, Status(Phase.ENDED, failure=Failure.of(timeout)))

    async def _release(self, record: JobRecord, outcome: Result) -> Store | None:
        """Free what an ended job holds. Return its output location, if Airflow may write there."""
        uri: str | None = self.files.default_output_uri
        if outcome.failure and record.output_uri != uri:
            uri = await self.backend.output_uri(record.job_id)
        await self.backend.cancel(record)
        return open_store(uri, self.service) if uri else None

    async def await_image(
        self, record: JobRecord, listener: Listener, reader: str | None, deadline: float | None
    ) -> Status:
        if record.build is None or self.builder is None:
            return Status(Phase.WAITING, since=record.submitted_at)
        builder = await in_thread(self.builder)
        cursor = self.files.cursor_key(record.attempt, f"{reader or 'script'}-build")
        try:
            async with asyncio.timeout(None) as alarm:
                _set(alarm, deadline or math.inf)
                ended = await follow(
                    builder, record.build, self.files.store, cursor, listener.note, listener.pacer
                )
        except TimeoutError:
            return Status(Phase.ENDED, failure=TIMED_OUT)
        if ended.failure:
            return Status(Phase.ENDED, failure=ended.failure)
        await self.backend.release(record)
        return Status(Phase.WAITING, since=max(record.submitted_at, ended.ended_at))

    async def _watch(
        self,
        record: JobRecord,
        first: Status,
        relay: LogRelay,
        listener: Listener,
        deadline: float | None,
    ) -> Status:
        reason, overdue = "", TIMED_OUT
        status_recorder = StatusRecorder(self.files, record, first.since)
        try:
            async with asyncio.timeout(None) as alarm, aclosing(self.backend.watch(record)) as seen:
                _set(alarm, deadline or math.inf)
                async for status in seen:
                    status_recorder.add(status)
                    if status.phase is Phase.ENDED:
                        _set(alarm, math.inf)
                        await status_recorder.finish()
                        return status
                    if status.phase is Phase.UNKNOWN:
                        listener.note(status.reason)
                    elif status.reason and status.reason != reason:
                        listener.note(reason := status.reason)
                    if status.phase is Phase.RUNNING:
                        relay.follow()
                    limits = {deadline or math.inf: TIMED_OUT}
                    if status.phase is Phase.WAITING:
                        since = max(first.since, status.since)
                        limits[since + record.capacity_timeout] = no_capacity(record, reason)
                    overdue = limits[min(limits)]
                    _set(alarm, min(limits))
        except TimeoutError:
            return Status(Phase.ENDED, failure=overdue)
        return Status(Phase.ENDED)

    async def _note_other_values(self, record: JobRecord, log: LogFn) -> None:
        others = range(1, record.hosts)
        results = await asyncio.gather(
            *(in_thread(self.files.result, record.attempt, host) for host in others)
        )
        for host, result in zip(others, results, strict=True):
            if result and result.value is not None:
                log(f"Warning: host {host} returned a value, but the result is host 0's None.")
                return

    def _discard_copies(self, record: JobRecord) -> None:
        """Delete a successful job's commits, and the copies of what it has published."""
        store = self.files.store
        with suppress(KineticError):  # They only cost storage.
            for folder in (
                self.files.commits_prefix,
                self.files.attempt_key(record.attempt, "files"),
            ):
                if keys := store.list(folder):
                    delete_all(store, keys, ignore)
                    store.remove_empty_folders(folder)


def quota_timeout(record: JobRecord, error: QuotaInUse) -> CapacityTimeout | None:
    """Return the error for an attempt that has waited long enough for a quota."""
    limit = min(record.capacity_timeout, OUTAGE_PATIENCE)
    if time.time() < record.submitted_at + limit:
        return None
    return CapacityTimeout(f"The job did not start within {limit:g} s. {error} Raise the quota.")


def _set(alarm: asyncio.Timeout, moment: float) -> None:
    if not alarm.expired():
        delay = moment - time.time()
        alarm.reschedule(None if delay == math.inf else asyncio.get_running_loop().time() + delay)
