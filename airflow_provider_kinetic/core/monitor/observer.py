"""Observing a job. Nothing here settles, restarts, stops or deletes one."""

import asyncio
import math
import time
from contextlib import aclosing, suppress
from dataclasses import dataclass

from airflow_provider_kinetic.core.aio import in_thread, set_deadline
from airflow_provider_kinetic.core.backends.base import Backend, Phase, Status
from airflow_provider_kinetic.core.monitor.log_relay import LogRelay
from airflow_provider_kinetic.core.monitor.outcome import decide_outcome
from airflow_provider_kinetic.core.monitor.status_recorder import StatusRecorder
from airflow_provider_kinetic.core.monitor.wait_limits import WaitLimits
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import (
    TIMED_OUT,
    Cause,
    Failure,
    JobRecord,
    Result,
)
from airflow_provider_kinetic.runtime.contract.retry import LogFn, Unavailable, backoff_delays
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

_SUBMISSION_POLL_INTERVAL = 2.0
# Seconds for which the backend may say nothing of a job before the store is asked in its place.
_BACKEND_PATIENCE = 3.0


@dataclass(frozen=True)
class Observer:
    """Reads a job's state from the store and the backend."""

    files: JobFiles
    backend: Backend

    async def latest_record(self) -> JobRecord:
        """Return the record of the job's latest attempt, or raise if the store has none."""
        if (record := await in_thread(self.files.latest_record)) is None:
            raise KineticError(
                f"The store {self.files.store.uri} has no job {self.files.job_id}; a local job can "
                "be watched only from its own machine, so set deferrable=False if this is another."
            )
        return record

    async def outcome(self, record: JobRecord) -> Result | None:
        """Return how an attempt ended, or None if no watcher has settled it."""
        return await in_thread(self.files.outcome, record.attempt)

    async def expected_outcome(self, record: JobRecord, status: Status) -> Result:
        """Return the outcome that an ended attempt would get if it were settled now."""
        return decide_outcome(record, await self.results(record), status)

    async def results(self, record: JobRecord) -> list[Result | None]:
        """Return each host's result, or None for a host that has written none."""
        reads = (in_thread(self.files.result, record.attempt, host) for host in range(record.hosts))
        return await asyncio.gather(*reads)

    async def stored_outcome(self, record: JobRecord) -> Result | None:
        """Return an attempt's outcome if the store alone tells it, settled or not."""
        if outcome := await self.outcome(record):
            return outcome
        if await self.has_results(record):
            return await self.expected_outcome(record, Status(Phase.ENDED))
        return None

    async def has_results(self, record: JobRecord) -> bool:
        """Return whether the hosts' results say how an attempt ended, whatever the backend saw."""
        if not await in_thread(self.files.result, record.attempt, 0):
            return False
        results = list(filter(None, await self.results(record)))
        if len(results) < record.hosts:
            return False
        failures = (r.failure for r in sorted(results, key=lambda r: r.ended_at) if r.failure)
        first = next(failures, None)
        # Only the backend knows why a host was told to stop.
        return first is None or first.cause is not Cause.PREEMPTED

    async def has_succeeded(self, record: JobRecord) -> bool:
        """Return whether the store shows that an attempt has succeeded."""
        outcome = await self.stored_outcome(record)
        return outcome is not None and outcome.failure is None

    async def status(self, record: JobRecord) -> Status:
        """Return the attempt's status now. One that has its results needs no backend."""
        if await self.has_results(record):
            return Status(Phase.ENDED)
        async with aclosing(self.backend.watch(record)) as statuses:
            status = await anext(statuses)
        if status.phase is Phase.UNKNOWN:
            raise Unavailable(status.reason)
        return status

    async def why_not_submitted(self, record: JobRecord) -> str:
        """Return why a worker is still trying to submit the attempt, or '' if none is."""
        scheduling = await in_thread(self.files.scheduling_status, record.attempt)
        return scheduling.reason if scheduling.submitting_until > time.time() else ""

    async def wait_until_submitted(self, record: JobRecord) -> None:
        while await self.why_not_submitted(record):  # noqa: ASYNC110 - a store sends no events
            await asyncio.sleep(_SUBMISSION_POLL_INTERVAL)

    async def wait_until_ended(
        self, record: JobRecord, since: float, relay: LogRelay, log: LogFn, deadline: float
    ) -> Status:
        """Stream an attempt's log and its reasons for waiting, and return its final status.

        An attempt that passes ``deadline`` or a limit on its wait for a node is reported as ended.

        :param since: When the attempt began to wait for a node.
        """
        reason = ""
        timeout_failure: Failure | None = TIMED_OUT
        limits = WaitLimits(record, since, deadline, await self._has_run(record))
        recorder = StatusRecorder(self.files, record, since)
        statuses = self.backend.watch(record)
        polling: asyncio.Task[None] | None = None

        async def poll_store(wait: asyncio.Timeout) -> None:
            """End the wait once the results are in, for a backend that may never answer again."""
            nonlocal timeout_failure
            await self._wait_for_results(record)
            timeout_failure = None
            set_deadline(wait, time.time())

        try:
            async with asyncio.timeout(None) as timeout, aclosing(statuses):
                set_deadline(timeout, deadline)
                polling = asyncio.create_task(poll_store(timeout))
                async for status in statuses:
                    polling.cancel()
                    recorder.add(status)
                    if status.phase is Phase.ENDED:
                        set_deadline(timeout, math.inf)
                        await recorder.finish()
                        return status
                    if status.phase is Phase.UNKNOWN:
                        log(status.reason)
                        polling = asyncio.create_task(poll_store(timeout))
                    elif status.reason and status.reason != reason:
                        reason = status.reason
                        log(reason)
                    if status.phase is Phase.RUNNING:
                        relay.follow()
                    limit, timeout_failure = limits.limit(status)
                    set_deadline(timeout, limit)
        except TimeoutError:
            return Status(Phase.ENDED, failure=timeout_failure)
        finally:
            if polling:
                polling.cancel()
        return Status(Phase.ENDED)

    async def _wait_for_results(self, record: JobRecord) -> None:
        await asyncio.sleep(_BACKEND_PATIENCE)
        for delay in backoff_delays():
            with suppress(KineticError):
                if await self.has_results(record):
                    return
            await asyncio.sleep(delay)

    async def _has_run(self, record: JobRecord) -> bool:
        """Return whether an attempt that goes on with an earlier one's wait has had its nodes."""
        if record.waiting_since:
            with suppress(KineticError):
                scheduling = await in_thread(self.files.scheduling_status, record.attempt)
                return bool(scheduling.running_at)
        return False
