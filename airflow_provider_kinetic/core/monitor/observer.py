"""Observing a job. Nothing here settles, restarts, stops or deletes one."""

from __future__ import annotations

import asyncio
import dataclasses
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from airflow_provider_kinetic.core.aio import in_thread, set_deadline
from airflow_provider_kinetic.core.backends.base import Backend, Outlook, Phase, Status
from airflow_provider_kinetic.core.monitor import fallback, progress
from airflow_provider_kinetic.core.monitor.log_relay import LogRelay
from airflow_provider_kinetic.core.monitor.outcome import capacity_failure, decide_outcome, state_of
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.pins import ImagePin
from airflow_provider_kinetic.runtime.contract.protocol import (
    TIMED_OUT,
    Cause,
    Failure,
    JobRecord,
    Result,
    SchedulingStatus,
)
from airflow_provider_kinetic.runtime.contract.retry import LogFn, Unavailable, backoff_delays
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

_SUBMISSION_POLL_INTERVAL = 2.0
# Seconds for which the backend may say nothing of a job before the store is asked in its place.
_BACKEND_PATIENCE = 3.0

# A watcher that has just started may see a pod before the event that says its node is coming.
EVENT_DELAY = 3.0

_FINAL_WRITE_TIMEOUT = 2.0

# Is told the image that an attempt's pods run, once that is known.
OnImage = Callable[[JobRecord, ImagePin], Coroutine[Any, Any, None]]

FINAL_STATES = ("success", "failed", "stopped")


@dataclass(frozen=True)
class Summary:
    """A job's latest attempt, with its state and the reason for that state."""

    record: JobRecord
    # waiting, running, preempted or moved (and due to restart), or one of FINAL_STATES.
    state: str
    reason: str = ""
    # How it ended, if it has.
    outcome: Result | None = None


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
        reads = (in_thread(self.files.result, record.attempt, host) for host in record.result_hosts)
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
        if len(results) < len(record.result_hosts):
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

    async def summarise(self, record: JobRecord) -> Summary:
        """Return an attempt's state, from its stored outcome or else from the backend."""
        if (outcome := await self.outcome(record)) is None:
            if (status := await self.status(record)).phase is not Phase.ENDED:
                return Summary(record, status.phase.name.lower(), status.reason)
            if reason := await self._why_not_submitted(record):
                return Summary(record, "waiting", reason)
            expected = await self.expected_outcome(record, status)
            # A watcher may have stored the outcome and removed the job in the meantime.
            outcome = await self.outcome(record) or expected
        reason = outcome.failure.message if outcome.failure else ""
        return Summary(record, state_of(record, outcome), reason, outcome)

    async def _why_not_submitted(self, record: JobRecord) -> str:
        """Return why a worker is still trying to submit the attempt, or '' if none is."""
        scheduling = await in_thread(self.files.scheduling_status, record.attempt)
        return scheduling.reason if scheduling.submitting_until > time.time() else ""

    async def wait_until_submitted(self, record: JobRecord) -> None:
        while await self._why_not_submitted(record):  # noqa: ASYNC110 - a store sends no events
            await asyncio.sleep(_SUBMISSION_POLL_INTERVAL)

    async def wait_until_ended(
        self,
        record: JobRecord,
        since: float,
        relay: LogRelay,
        log: LogFn,
        deadline: float,
        on_image: OnImage | None = None,
    ) -> Status:
        """Stream an attempt's log and its reasons for waiting, and return its final status.

        An attempt that passes ``deadline`` or a limit on its wait for a node is reported as ended.

        :param since: When the attempt began to wait for a node.
        """
        reason = ""
        timeout_failure: Failure | None = TIMED_OUT
        limits = WaitLimits(record, since, deadline, await self._has_run(record))
        recorder = StatusRecorder(self.files, record, since, on_image)
        statuses = self.backend.watch(record)
        polling: asyncio.Task[None] | None = None

        async def poll_store(wait: asyncio.Timeout, status: Status | None = None) -> None:
            """End the wait once the store says so, which the backend may never do."""
            nonlocal timeout_failure
            timeout_failure = await self._wait_for_store(record, status)
            set_deadline(wait, time.time())

        reporting = None
        if record.shards:
            reporting = asyncio.create_task(progress.log_periodically(self.files, record, log))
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
                    if status.phase is Phase.UNKNOWN or record.shards:
                        polling = asyncio.create_task(poll_store(timeout, status))
                    if status.phase is Phase.UNKNOWN:
                        log(status.reason)
                    elif status.reason and status.reason != reason:
                        reason = status.reason
                        log(reason)
                    if status.phase is Phase.RUNNING:
                        relay.follow(status.started)
                    limit, timeout_failure = limits.limit(status)
                    set_deadline(timeout, limit)
        except TimeoutError:
            return Status(Phase.ENDED, failure=timeout_failure)
        finally:
            for task in filter(None, (polling, reporting)):
                task.cancel()
        return Status(Phase.ENDED)

    async def _wait_for_store(self, record: JobRecord, status: Status | None) -> Failure | None:
        """Wait for the attempt's results, or return the crash of a worker that ends it."""
        if status is None or status.phase is Phase.UNKNOWN:
            await asyncio.sleep(_BACKEND_PATIENCE)
        crashes, delays = status.crashes if status else {}, backoff_delays()
        while True:
            with suppress(KineticError):
                if await self.has_results(record):
                    return None
                if failure := await progress.fatal_crash(self.files, record.attempt, crashes):
                    return failure
                crashes = {}
            await asyncio.sleep(next(delays))

    async def _has_run(self, record: JobRecord) -> bool:
        """Return whether an attempt that goes on with an earlier one's wait has had its nodes."""
        if record.waiting_since:
            with suppress(KineticError):
                scheduling = await in_thread(self.files.scheduling_status, record.attempt)
                return bool(scheduling.running_at)
        return False


class WaitLimits:
    """Follows one attempt's statuses, and says by when it must have left each.

    A wait for a node ends at ``capacity_timeout``, or sooner to try another choice or to let go of
    nodes that are of no use without the others.

    :param since: When the attempt began to wait for a node.
    :param has_run: Whether the attempt has had its nodes before, as one that a queue suspended has.
    """

    def __init__(self, record: JobRecord, since: float, deadline: float, has_run: bool) -> None:
        self._record = record
        self._since = since
        self._deadline = deadline
        self._has_run = has_run
        self._started_at = time.time()
        # The last status that said why the attempt waits.
        self._explained = Status(Phase.WAITING)

    def limit(self, status: Status) -> tuple[float, Failure]:
        """Return when to end the attempt if its status stays the same, and with which failure."""
        record = self._record
        self._has_run |= status.phase is Phase.RUNNING
        limits = [(self._deadline, TIMED_OUT)]
        if status.phase is Phase.WAITING:
            if status.reason:
                self._explained = status
            since = max(self._since, status.since)
            whole_wait_since = since if self._has_run else record.waiting_since or since
            # A job that stands in a moving line does not lack capacity.
            timeout_at = max(whole_wait_since, status.turnover_at) + record.capacity_timeout
            limits.insert(0, (timeout_at, capacity_failure(record, self._explained)))
            reason = self._explained.reason
            reason = reason[:1].lower() + reason[1:]
            passed_over = Failure(Cause.PASSED_OVER, reason)
            limits.append((self._fallback_time(status.outlook, since), passed_over))
            if status.partly_placed_at and status.outlook is not Outlook.COMING:
                let_go_at = status.partly_placed_at + fallback.hold_seconds(record)
                partly = f"only some of its {record.hosts} hosts have a node, and it is {reason}"
                let_go_at = max(let_go_at, self._started_at + EVENT_DELAY)
                limits.append((let_go_at, Failure(Cause.PASSED_OVER, partly)))
        return min(limits, key=lambda limit: limit[0])

    def _fallback_time(self, outlook: Outlook, since: float) -> float:
        record = self._record
        if outlook is Outlook.COMING or not fallback.has_alternative(record):
            return math.inf
        # Once every choice has been refused, going round at once would only flood the cluster.
        is_first_round = record.passed_over < len(fallback.open_choices(record))
        if outlook is Outlook.REFUSED and is_first_round:
            return time.time()
        return max(since + record.fallback_after, self._started_at + EVENT_DELAY)


class StatusRecorder:
    """Stores why an attempt waits, and when it was placed and started.

    Writes run in the background and their errors are ignored, so that a slow store cannot delay the
    watcher.
    """

    def __init__(
        self, files: JobFiles, record: JobRecord, waiting_since: float, on_image: OnImage | None
    ) -> None:
        self._files, self._record, self._on_image = files, record, on_image
        self._attempt = record.attempt
        self._written = SchedulingStatus()
        self._first_running_at: float | None = None
        self._latest = SchedulingStatus(built_at=waiting_since if record.build else 0.0)
        self._writer: asyncio.Task[None] | None = None
        self._image_writer: asyncio.Task[None] | None = None

    def add(self, status: Status) -> None:
        """Record a new status from the backend, without waiting for the write."""
        previous = self._latest
        is_running = status.phase is Phase.RUNNING
        self._latest = dataclasses.replace(
            previous,
            reason=status.reason,
            placed_at=status.placed_at or previous.placed_at,
            running_at=previous.running_at or (time.time() if is_running else 0.0),
        )
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write())
        if status.image and self._on_image and self._image_writer is None:
            self._image_writer = asyncio.create_task(self._on_image(self._record, status.image))

    async def finish(self) -> None:
        """Wait briefly for the writes in progress."""
        if writers := list(filter(None, [self._writer, self._image_writer])):
            await asyncio.wait(writers, timeout=_FINAL_WRITE_TIMEOUT)

    async def _write(self) -> None:
        with suppress(KineticError):
            while (latest := self._latest) != self._written:
                if self._first_running_at is None:  # Keep an earlier watcher's start time.
                    earlier = await in_thread(self._files.scheduling_status, self._attempt)
                    self._first_running_at = earlier.running_at
                running_at = self._first_running_at or latest.running_at
                merged = dataclasses.replace(latest, running_at=running_at)
                await in_thread(self._files.write_scheduling_status, self._attempt, merged)
                self._written = latest
