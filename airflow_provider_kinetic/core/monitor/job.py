"""A job's life cycle: waiting for it, settling each attempt, and stopping it.

Blocking and deferred runs share this code. Its state is in the store and the backend, and each
step is safe to repeat, so any number of watchers may come and go at any point.

Stopping a job needs only the backend, and collecting one that has ended needs only the store. So
neither ever waits long for the other.
"""

import asyncio
import functools
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from airflow_provider_kinetic.core import sizing
from airflow_provider_kinetic.core.aio import ends_within, in_thread, retry_async, set_deadline
from airflow_provider_kinetic.core.backends.base import Backend, Phase, QuotaInUse, Status
from airflow_provider_kinetic.core.images.builds import Builder
from airflow_provider_kinetic.core.monitor import fallback, last_commit
from airflow_provider_kinetic.core.monitor.listener import Listener, ignore
from airflow_provider_kinetic.core.monitor.log_relay import LogRelay, follow_build
from airflow_provider_kinetic.core.monitor.observer import Observer
from airflow_provider_kinetic.core.monitor.outcome import STOPPED, should_restart, state_of
from airflow_provider_kinetic.core.provenance import documents, producers
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract import retry
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.pins import ImagePin
from airflow_provider_kinetic.runtime.contract.protocol import TIMED_OUT, Failure, JobRecord, Result
from airflow_provider_kinetic.runtime.contract.retry import LogFn, RetryPolicy, Unavailable
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.stores import Stores, is_bucket_uri
from airflow_provider_kinetic.runtime.stores.transfer import delete_all

T = TypeVar("T")

# After a crash, the last lines are in the log stream and not in the store.
LOG_DRAIN_TIMEOUT = 3.0
# The most objects of a bucket whose deletion a result waits for. The sweeper deletes any more.
QUICK_DELETES = 250
# A job with shards may leave millions of objects, whose names would fill the memory.
_DELETES_AT_ONCE = 20_000
# A worker that is told to stop has five seconds left.
_STOP_RECORD_TIMEOUT = 2.0
# Seconds after which work that can do without the store goes on without it.
STORE_PATIENCE = 10.0
# The longest that a result waits for its job's objects to be deleted. Kubernetes or the sweeper
# deletes any that are left.
RELEASE_TIMEOUT = 30.0
# A node reports a container about a second after its start, by when a short job has ended.
_IMAGE_PATIENCE = 3.0


@dataclass(frozen=True)
class Job:
    """One job, and the actions that change it. ``observer`` is for looking without acting."""

    files: JobFiles
    backend: Backend
    # Called only for a job whose image is being built. It may block.
    builder: Callable[[], Builder] | None = None
    # Opens an output location outside the job's own store.
    stores: Stores = field(default_factory=Stores)
    # Enters an attempt's value in the cache.
    cache_value: Callable[[JobRecord, object, LogFn], None] | None = None
    # Lets later jobs reuse an ended job's shards.
    cache_shards: Callable[[JobRecord], None] | None = None

    @property
    def observer(self) -> Observer:
        return Observer(self.files, self.backend)

    async def wait(
        self, listener: Listener, reader: str | None, deadline: float | None = None
    ) -> Result:
        """Stream the log until the job ends, restarting it where it can go on. Return its outcome.

        :param reader: Names a cursor, so that a later wait resumes the log. None shows all of it.
        :param deadline: When to stop the job, in seconds since the epoch.
        """
        log = listener.note
        record = await _retried(log, self.observer.latest_record)
        if record.origin and (reused := await _retried(log, self.observer.outcome, record)):
            await in_thread(listener.attempt, record)
            return reused
        # To anyone but its own task, a job that is still being submitted looks lost.
        if reader is None:
            await _retried(log, self.observer.wait_until_submitted, record)
        while True:
            await in_thread(listener.attempt, record)
            outcome = await self._finish_attempt(record, listener, reader, deadline or math.inf)
            if outcome.failure is None or not should_restart(record, outcome):
                return outcome
            ended, failure = record, outcome.failure
            record = await _retried(log, _record_next_attempt, self.files, ended, failure)
            log(fallback.describe_restart(ended, failure, record))

    async def wait_for_image(
        self, record: JobRecord, listener: Listener, reader: str | None, deadline: float = math.inf
    ) -> Status:
        """Follow the build that an attempt is held for, if any, and then let the attempt start."""
        if record.build is None or self.builder is None:
            return Status(Phase.WAITING, since=record.submitted_at)
        if await self.observer.has_results(record):
            return Status(Phase.ENDED)
        builder = await in_thread(self.builder)
        cursor = self.files.cursor_key(record.attempt, f"{reader or 'script'}-build")
        try:
            async with asyncio.timeout(None) as timeout:
                set_deadline(timeout, deadline)
                build = await follow_build(
                    builder, record.build, self.files.store, cursor, listener.note, listener.pacer
                )
        except TimeoutError:
            return Status(Phase.ENDED, failure=TIMED_OUT)
        if build.failure:
            return Status(Phase.ENDED, failure=build.failure)
        await self.backend.unsuspend(record)
        return Status(Phase.WAITING, since=max(record.submitted_at, build.ended_at))

    async def pin_image(self, record: JobRecord, image: ImagePin) -> None:
        """Keep an attempt's image for a restart in the backend, and for a retry in the store."""
        key = ImagePin.key(self.files, record.attempt)
        steps: list[Callable[[], Awaitable[object]]] = [
            lambda: self.backend.pin_image(record, image),
            lambda: in_thread(self.files.store.create, key, image.to_json()),
        ]
        writes = (retry_async(step, ignore, retry.REQUEST_POLICY) for step in steps)
        await asyncio.gather(*writes, return_exceptions=True)

    async def pin_image_once_seen(
        self, record: JobRecord, patience: float | None = _IMAGE_PATIENCE
    ) -> None:
        """Pin the image of an attempt that may have had no watcher, within some seconds."""
        if not self.backend.capabilities.runs_images:
            return
        key = ImagePin.key(self.files, record.attempt)
        with suppress(KineticError, TimeoutError):
            async with asyncio.timeout(patience), aclosing(self.backend.watch(record)) as statuses:
                if await in_thread(self.files.store.exists, key):
                    return
                async for status in statuses:
                    if status.image:
                        await self.pin_image(record, status.image)
                    if status.image or (patience and status.phase is Phase.UNKNOWN):
                        return

    async def settle(self, record: JobRecord, status: Status) -> Result:
        """Record an ended attempt's outcome and return it. The first watcher to do so decides."""
        outcome = await self.observer.expected_outcome(record, status)
        return await in_thread(self.files.settle, record.attempt, outcome)

    async def has_failed(self, record: JobRecord) -> bool:
        """Return whether the job has failed and will not restart. It settles an ended attempt."""
        if (outcome := await self._outcome_or_restart(record)) is None:
            status = await self.observer.status(record)
            if status.phase is not Phase.ENDED:
                return False
            outcome = await self.settle(record, status)
        return outcome.failure is not None and not should_restart(record, outcome)

    async def save_in_cache(self, record: JobRecord, result: Result | None, log: LogFn) -> None:
        """Enter a successful job in the cache, if its task has ``cache=``."""
        if record.cache_key and result and self.cache_value:
            save = functools.partial(self.cache_value, record, result.value, log)
            await _clean_up(log, lambda: in_thread(save), retry.REQUEST_POLICY)

    def delete_commits(self, record: JobRecord, limit: int | None = None) -> None:
        """Delete a successful job's commits, and its spare copies of the outputs. This blocks.

        :param limit: A folder with more files is left for a later call.
        """
        files = self.files
        with suppress(KineticError):  # They only cost storage.
            for folder in (files.commits_prefix, files.attempt_key(record.attempt, "files")):
                keys = files.store.list(folder, limit + 1 if limit else _DELETES_AT_ONCE)
                if not keys or (limit and len(keys) > limit):
                    continue
                delete_all(files.store, keys, ignore)
                while len(keys) == _DELETES_AT_ONCE:
                    keys = files.store.list(folder, _DELETES_AT_ONCE)
                    delete_all(files.store, keys, ignore)
                files.store.remove_empty_folders(folder)

    async def stop(
        self,
        why: Failure = STOPPED,
        log: LogFn = ignore,
        policy: RetryPolicy = retry.REQUEST_POLICY,
    ) -> None:
        """End the job, unless it has ended. Ids of stopped jobs are never reused."""
        output_uri = await retry_async(lambda: self.remove(why), ignore, policy)
        recording = asyncio.create_task(
            retry_async(lambda: self.record_stop(why, output_uri, log), ignore, policy)
        )
        if not await ends_within(STORE_PATIENCE, recording):
            log(f"{self.files.job_id} no longer runs. Waiting for the store, to record that.")
        await recording

    async def remove(self, why: Failure) -> str | None:
        """Free all that the job holds, whether or not the store answers. ``record_stop`` follows.

        Return the job's output location, which the backend forgets with it.
        """
        # The stop is recorded first if that is quick, so that other watchers learn why it went.
        with suppress(KineticError, TimeoutError):
            await asyncio.wait_for(self._settle_as_stopped(why), _STOP_RECORD_TIMEOUT)
        return await self._cancel_all()

    async def record_stop(self, why: Failure, output_uri: str | None, log: LogFn) -> None:
        """Store the outcome of a job that has been removed, and export its last commit.

        :param output_uri: Its output location, from a source that the job cannot rewrite.
        """
        try:
            record, outcome = await self._settle_as_stopped(why)
        except UnreadableDocument as error:
            log(str(error))
            return
        if record is None or outcome is None:
            return
        # A watcher may have restarted the job before there was an outcome to prevent that.
        await self.backend.cancel(record)
        await self._save_ending(record, outcome)
        if outcome.failure:
            try:
                await in_thread(self._export, record, output_uri, log)
            except Unavailable:
                raise
            except KineticError as error:
                log(f"The job has stopped, and its last commit could not be copied: {error}")

    async def _finish_attempt(
        self, record: JobRecord, listener: Listener, reader: str | None, deadline: float
    ) -> Result:
        """Watch one attempt to its end and settle it. Clean up, unless the job is to restart."""
        log = listener.note
        relay = LogRelay(self.backend, self.files, record, reader, listener.line, listener.pacer)
        await _retried(log, relay.load_cursor)
        if skipped := listener.skipped_lines.get(record.attempt):
            relay.skip(skipped)
        output_uri, pause = None, None
        try:
            if (outcome := await _retried(log, self._outcome_or_restart, record)) is None:
                pause = asyncio.create_task(self._end_pause(record, log))
                status = await _retried(
                    log, self.wait_for_image, record, listener, reader, deadline
                )
                if status.phase is not Phase.ENDED:
                    status = await self.observer.wait_until_ended(
                        record, status.since, relay, log, deadline, self.pin_image
                    )
                outcome, output_uri = await self._settle_or_remove(record, status, log)
                if outcome.failure and outcome.failure == status.failure and status.has_log:
                    await relay.drain(LOG_DRAIN_TIMEOUT)
            if not should_restart(record, outcome):
                released, _ = await asyncio.gather(
                    self._release(record, outcome, log),
                    _clean_up(log, lambda: self._save_ending(record, outcome)),
                )
                output_uri = released or output_uri
            await _clean_up(log, relay.finish)
        finally:
            if pause:
                pause.cancel()
            await relay.close()
        if outcome.failure is None:
            await _clean_up(log, lambda: in_thread(sizing.remember, self.files, record))
            await self.save_in_cache(record, outcome, log)
            limit = QUICK_DELETES if is_bucket_uri(self.files.store.uri) else None
            await in_thread(self.delete_commits, record, limit)
        elif not should_restart(record, outcome):
            export = functools.partial(self._export, record, output_uri, log)
            await _clean_up(log, lambda: in_thread(export), retry.EXPORT_POLICY)
        return outcome

    async def _save_ending(self, record: JobRecord, outcome: Result) -> None:
        """Store what must be known of the job's end after its records are pruned."""
        ending = documents.Ending.of(record, outcome, state_of(record, outcome))
        await asyncio.gather(
            in_thread(documents.write_ending, self.files, ending),
            in_thread(documents.write_if_missing, self.files, record),
            in_thread(producers.register, self.files, record),
        )
        if record.shards_key and self.cache_shards:
            await in_thread(self.cache_shards, record)

    async def _end_pause(self, record: JobRecord, log: LogFn) -> None:
        """If the previous attempt let go of its nodes, ask for them again when it is time."""
        if seconds := fallback.pause_seconds(record):
            await asyncio.sleep(record.submitted_at + seconds - time.time())
            try:
                await _retried(log, self.backend.unsuspend, record)
            except KineticError as error:
                log(f"The job cannot ask for its nodes again: {error}")

    async def _outcome_or_restart(self, record: JobRecord) -> Result | None:
        """Return a settled attempt's outcome. Otherwise make sure that a restart has started."""
        outcome = await self.observer.outcome(record)
        if outcome is not None or not record.restarts or await self.observer.has_results(record):
            return outcome
        try:
            await self.backend.restart(record)
        except QuotaInUse as error:
            if not (timeout := error.timeout_error(record)):
                raise
            await self.settle(record, Status(Phase.ENDED, failure=Failure.of(timeout)))
        # Read again, as the job may have been stopped just before it restarted.
        return await self.observer.outcome(record)

    async def _settle_or_remove(
        self, record: JobRecord, status: Status, log: LogFn
    ) -> tuple[Result, str | None]:
        """Settle an attempt. If the store is silent, first remove one that could run on.

        Return the outcome and, if the job was removed, its output location.
        """
        output_uri = None
        # A job that has passed a limit, or cannot start, still has its pods.
        has_pods = status.failure is not None and not (status.can_restart or status.has_log)
        is_last = fallback.next_attempt(record, status.failure) is None
        settling = asyncio.create_task(_retried(log, self.settle, record, status))
        try:
            if has_pods and is_last and not await ends_within(STORE_PATIENCE, settling):
                output_uri = await _clean_up(log, self._cancel_all, retry.CUT_SHORT_POLICY)
            return await settling, output_uri
        finally:
            settling.cancel()

    async def _settle_as_stopped(self, why: Failure) -> tuple[JobRecord | None, Result | None]:
        """Settle the job's last attempt as stopped, and return its record and outcome."""
        record = await in_thread(self.files.latest_record)
        while record:
            outcome = await self.settle(record, Status(Phase.ENDED, failure=why))
            if outcome.failure is None or not should_restart(record, outcome):
                return record, outcome
            record = await _record_next_attempt(self.files, record, outcome.failure)
        return None, None

    async def _cancel_all(self) -> str | None:
        """Delete every attempt from the backend, and return the job's output location."""
        output_uri = await self.backend.output_uri(self.files.job_id)
        await self.backend.cancel_all(self.files.job_id)
        return output_uri

    async def _release(self, record: JobRecord, outcome: Result, log: LogFn) -> str | None:
        """Free what a settled job holds. Return its output location, if an export needs that."""
        output_uri = None
        if outcome.hosts_ended_at:
            await self.pin_image_once_seen(record)

        async def release() -> None:
            nonlocal output_uri
            if outcome.failure and record.output_uri != self.files.default_output_uri:
                output_uri = output_uri or await self.backend.output_uri(record.job_id)
            await self.backend.cancel(record)

        if outcome.failure and not outcome.hosts_ended_at:  # It may still run.
            await _clean_up(log, release, retry.CUT_SHORT_POLICY)
            return output_uri
        try:
            await asyncio.wait_for(_clean_up(log, release, retry.RELEASE_POLICY), RELEASE_TIMEOUT)
        except TimeoutError:
            log("The job has ended, and tidying up after it failed: the cluster does not answer.")
        return output_uri

    def _export(self, record: JobRecord, trusted_uri: str | None, log: LogFn) -> None:
        """Copy a job's last commit to its output location, if Airflow may write there."""
        is_default = record.output_uri == self.files.default_output_uri
        uri = record.output_uri if is_default else trusted_uri
        last_commit.export(self.files, record, self.stores.open(uri) if uri else None, log)
        producers.register(self.files, record)


async def _record_next_attempt(files: JobFiles, ended: JobRecord, failure: Failure) -> JobRecord:
    """Write and return the record of the attempt that follows one which is to restart.

    This is the first step of a restart, and ``Backend.restart`` the second. Each is safe to repeat.
    """
    record = fallback.next_attempt(ended, failure)
    assert record is not None
    waiting_since = ended.waiting_since if record.passed_over else None
    if record.passed_over and not waiting_since:
        scheduling = await in_thread(files.scheduling_status, ended.attempt)
        waiting_since = max(ended.submitted_at, scheduling.built_at)
    record = replace(
        record,
        submitted_at=time.time(),
        began_at=ended.first_submitted_at,
        waiting_since=waiting_since,
    )
    await in_thread(files.write_record, record)
    return record


async def _retried(log: LogFn, step: Callable[..., Awaitable[T]], *args: object) -> T:
    """Run one step of waiting for a job, through any outage."""
    return await retry_async(lambda: step(*args), log, retry.WATCH_POLICY)


async def _clean_up(
    log: LogFn, step: Callable[[], Awaitable[T]], policy: RetryPolicy | None = None
) -> T | None:
    """Run a step that follows an attempt's end. If it fails, the outcome still stands."""
    try:
        return await retry_async(step, log, policy or retry.CLEANUP_POLICY)
    except KineticError as error:
        log(f"The job has ended, and tidying up after it failed: {error}")
        return None
