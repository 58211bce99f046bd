"""Starting jobs at one site, and finding them again."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import itertools
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from airflow_provider_kinetic.core.aio import in_thread, retry_async
from airflow_provider_kinetic.core.backends.base import (
    Backend,
    Phase,
    QuotaInUse,
    Status,
    Submission,
)
from airflow_provider_kinetic.core.backends.credentials import Credentials
from airflow_provider_kinetic.core.backends.registry import backend_class
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.extras import needs_gke
from airflow_provider_kinetic.core.images import build_lease
from airflow_provider_kinetic.core.images.base import Builder
from airflow_provider_kinetic.core.images.docker_builder import DockerBuilder
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.submit.prepare import Request, prepare
from airflow_provider_kinetic.core.submit.start_messages import start_messages
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.protocol import (
    Cause,
    Failure,
    JobRecord,
    SchedulingStatus,
)
from airflow_provider_kinetic.runtime.contract.retry import (
    MAX_BACKOFF,
    REQUEST_POLICY,
    LogFn,
    Unavailable,
)
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.stores import Stores
from airflow_provider_kinetic.runtime.stores.gcs.client import GcsClient


@dataclass(frozen=True)
class Client:
    site: Site
    stores: Stores
    store: Store
    backend: Backend
    builder: Callable[[], Builder]
    credentials: Credentials

    @classmethod
    def connect(cls, site: Site, credentials: Credentials) -> Client:
        gcs = GcsClient(functools.partial(credentials.google, site), site.storage_emulator)
        stores = Stores(gs=gcs)
        backend = backend_class(site).connect(site, credentials)
        store = stores.open(site.store)
        builder = functools.cache(lambda: _builder(site, credentials, store))
        return cls(site, stores, store, backend, builder, credentials)

    def job(self, job_id: str) -> Job:
        return Job(JobFiles(self.store, job_id), self.backend, self.builder, self.stores)

    async def at(self, record: JobRecord) -> Client:
        """Return the client for where an attempt runs, as the connection may have changed since.

        It raises ``ConfigurationError`` if that place can no longer be reached.
        """
        try:
            site = self.site.moved_to(record)
        except ConfigurationError:
            if await self.backend.holds(record):
                return self
            raise
        if site == self.site or await self.backend.holds(record):
            return self
        there = Client.connect(site, self.credentials)
        await there.backend.holds(record)
        return there

    async def locate(self, job_id: str) -> Client:
        """Return the client for where a job runs, or this one if that cannot be reached."""
        with suppress(ConfigurationError):
            if record := await in_thread(self.job(job_id).files.latest_record):
                return await self.at(record)
        return self

    async def claim(self, identity: Identity, log: LogFn) -> Job:
        """Return the one job that an identity may use, having stopped any other in its slot."""

        async def claim() -> Job:
            for retired in itertools.count():
                job = self.job(identity.job_id(retired))
                if not await in_thread(_needs_new_id, job.files, identity):
                    break
            slots = filter(None, {identity.slot, identity.former_slot})
            found = await asyncio.gather(*map(self.backend.find, slots))
            for other in set().union(*found) - {job.files.job_id}:
                log(f"Stopping {other}, which an earlier try of this task left behind")
                await self.job(other).stop(log=log)
            return job

        return await retry_async(claim, log, REQUEST_POLICY)

    def last_job(self, identity: Identity) -> Job:
        """Return the job that an identity last submitted. It blocks."""
        jobs = (self.job(identity.job_id(retired)) for retired in itertools.count())
        return next(
            job for job, later in itertools.pairwise(jobs) if not later.files.latest_record()
        )

    async def start(self, job: Job, request: Request, log: LogFn) -> JobRecord:
        """Adopt the job if it is alive or has succeeded; otherwise submit its next attempt.

        A job that is adopted stays where it is, so watch it through ``locate``.
        """

        async def plan() -> Submission | JobRecord:
            earlier = await in_thread(job.files.latest_record)
            if earlier and await self._goes_on(earlier, log):
                return earlier
            attempt = earlier.attempt + 1 if earlier else 1
            submission = await in_thread(prepare, request, job.files, attempt, self.stores, log)
            location = self.site.location(await self.backend.fingerprint())
            record = dataclasses.replace(submission.record, location=location)
            return await self._with_image(dataclasses.replace(submission, record=record), log)

        planned = await retry_async(plan, log, REQUEST_POLICY)
        if isinstance(planned, JobRecord):
            where = "" if planned.place in (None, self.site.place) else f" to {planned.place}"
            log(f"Attaching to {planned.job_id}, which an earlier try submitted{where}")
            return planned
        for message in start_messages(planned, self.backend):
            log(message)
        try:
            await self._submit(job.files, planned, log)
        except Unavailable:
            raise
        except KineticError as error:
            try:
                await job.stop(Failure.of(error))
            finally:  # What refused the job may refuse to remove it, and the first error says more.
                raise error from None
        return planned.record

    async def _goes_on(self, record: JobRecord, log: LogFn) -> bool:
        """Say whether an earlier try's job is alive or has succeeded. If not, remove it."""
        try:
            job = (await self.at(record)).job(record.job_id)
        except ConfigurationError as error:
            return await self._give_up(record, error, log)
        if not await job.has_failed(record):
            return True
        await job.backend.cancel(record)
        return False

    async def _give_up(self, record: JobRecord, error: ConfigurationError, log: LogFn) -> bool:
        """Settle an attempt that is out of reach, so that it can store no commit or output."""
        job = self.job(record.job_id)
        lost = Failure(Cause.LOST, f"The job is in {record.place}, which is out of reach: {error}")
        outcome = await job.settle(record, Status(Phase.ENDED, failure=lost))
        if outcome.failure == lost:
            log(f"{lost.message} If it still runs, delete the Job of {record.job_id} there.")
        return outcome.failure is None

    async def _submit(self, files: JobFiles, submission: Submission, log: LogFn) -> None:
        record, has_waited = submission.record, False

        async def submit() -> None:
            nonlocal has_waited
            await in_thread(files.write_record, record)
            try:
                await self.backend.submit(submission)
            except QuotaInUse as error:
                if timeout := error.timeout_error(record):
                    raise timeout from None
                has_waited = True
                seen = SchedulingStatus(
                    reason=str(error), submitting_until=time.time() + 6 * MAX_BACKOFF
                )
                await in_thread(files.write_scheduling_status, record.attempt, seen)
                raise
            if has_waited:
                await in_thread(files.write_scheduling_status, record.attempt, SchedulingStatus())

        await retry_async(submit, log, REQUEST_POLICY)

    async def _with_image(self, submission: Submission, log: LogFn) -> Submission:
        if submission.recipe is None:
            return submission
        builder = await in_thread(self.builder)
        build = await build_lease.provide(submission.recipe, builder, self.store, log)
        # The wait for a node begins now.
        record = dataclasses.replace(submission.record, build=build, submitted_at=time.time())
        return dataclasses.replace(submission, record=record)

    async def check(self) -> dict[str, str]:
        """Return each thing that jobs need, with what is wrong with it or else ''."""
        findings, probe = await self.backend.check(), f"probes/{uuid.uuid4().hex}"
        try:
            await in_thread(self.store.write, probe, b"")
            await in_thread(self.store.list, "probes")
            await in_thread(self.store.delete, probe)
        except KineticError as error:
            return {**findings, "store": str(error)}
        return {**findings, "store": ""}


def _builder(site: Site, credentials: Credentials, store: Store) -> Builder:
    if site.target != "gke":
        return DockerBuilder()
    try:
        from airflow_provider_kinetic.core.gcp.cloud_build import CloudBuilder
    except ImportError:
        raise needs_gke("Cloud Build") from None
    return CloudBuilder(site, functools.partial(credentials.google, site), store)


def _needs_new_id(files: JobFiles, identity: Identity) -> bool:
    record = files.latest_record()
    if record is None or (outcome := files.outcome(record.attempt)) is None:
        return False
    if outcome.failure:
        return outcome.failure.cause is Cause.STOPPED
    # The same try run again, as by `airflow tasks test`, wants a new result.
    return record.try_number >= identity.try_number
