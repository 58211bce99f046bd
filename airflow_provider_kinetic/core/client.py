"""The client that submits jobs to one site and finds them again."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import importlib
import itertools
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from airflow_provider_kinetic.core import shard_listing, submitting
from airflow_provider_kinetic.core.aio import ends_within, in_thread, retry_async, retry_in_thread
from airflow_provider_kinetic.core.backends.base import Backend, Credentials, Phase, Status
from airflow_provider_kinetic.core.backends.registry import backend_class
from airflow_provider_kinetic.core.cache import entry
from airflow_provider_kinetic.core.cache.lease import DuplicateCall, Leases
from airflow_provider_kinetic.core.cache.lookup import Lookup
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.extras import missing_extra
from airflow_provider_kinetic.core.images.builds import Builder
from airflow_provider_kinetic.core.images.docker_builder import DockerBuilder
from airflow_provider_kinetic.core.monitor.job import STORE_PATIENCE, Job
from airflow_provider_kinetic.core.monitor.outcome import CLEARED
from airflow_provider_kinetic.core.payload.build import Payload, build_payload
from airflow_provider_kinetic.core.payload.request import Request
from airflow_provider_kinetic.core.submit import earlier_jobs, resume
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, JobRecord
from airflow_provider_kinetic.runtime.contract.retry import REQUEST_POLICY, LogFn, Unavailable
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.stores import Stores, is_bucket_uri
from airflow_provider_kinetic.runtime.stores.gcs.client import GcsClient
from airflow_provider_kinetic.runtime.stores.s3.client import S3Client

# More jobs than a task instance ever has between two clears.
_MAX_RETIRED_IDS = 1000
_IMPORTING = threading.Lock()


@dataclass(frozen=True)
class Client:
    """Submits and finds jobs, using one site's store, backend and image builder."""

    site: Site
    stores: Stores
    store: Store
    backend: Backend
    # Creates the builder on first use, because it may need the gke extra.
    builder: Callable[[], Builder]
    credentials: Credentials

    @classmethod
    def connect(cls, site: Site, credentials: Credentials) -> Client:
        if is_bucket_uri(site.store):
            _import_shared_libraries()
        gcs = GcsClient(functools.partial(credentials.google, site), site.storage_emulator)
        s3 = S3Client(functools.partial(credentials.s3, site), site.s3_endpoint)
        stores = Stores(gs=gcs, s3=s3)
        backend = backend_class(site).connect(site, credentials)
        store = stores.open(site.store)
        builder = functools.cache(lambda: _builder(site, credentials, store))
        return cls(site, stores, store, backend, builder, credentials)

    def job(self, job_id: str) -> Job:
        """Return a handle for the job with this id, which need not exist."""
        files = JobFiles(self.store, job_id)
        cache_value = functools.partial(entry.save, files, self.stores, self.backend.capabilities)
        cache_shards = functools.partial(entry.vouch, files, self.stores, self.backend.capabilities)
        return Job(files, self.backend, self.builder, self.stores, cache_value, cache_shards)

    def leases(self, cache_key: str) -> Leases:
        """Return the leases that say which job is computing a key's result."""
        return Leases(self.site, self.store, self.job, cache_key)

    async def store_problem(self) -> str:
        """Return why the store cannot be used now, or '' if it can. This takes seconds at most."""
        try:
            await asyncio.wait_for(in_thread(self.store.list, "probes", 1), STORE_PATIENCE)
        except KineticError as error:
            return str(error)
        except TimeoutError:
            return f"The store {self.store.uri} does not answer."
        return ""

    async def for_attempt(self, record: JobRecord) -> Client:
        """Return a client for the site where an attempt runs.

        The connection may have changed since the attempt was submitted. Raises
        ``ConfigurationError`` if the attempt's site is unreachable.
        """
        try:
            site = self.site.moved_to(record)
        except ConfigurationError:
            if await self.backend.has_attempt(record):
                return self
            raise
        if site == self.site or await self.backend.has_attempt(record):
            return self
        other_client = Client.connect(site, self.credentials)
        await other_client.backend.has_attempt(record)  # Raises if it cannot be reached.
        return other_client

    async def locate(self, job_id: str) -> Client:
        """Return a client for the site where a job runs, or this client if that is unreachable."""
        job = self.job(job_id)
        with suppress(ConfigurationError):
            if record := await in_thread(job.files.latest_record):
                try:
                    return await self.for_attempt(record)
                except Unavailable:
                    if not await job.observer.has_succeeded(record):
                        raise
        return self

    async def claim(self, identity: Identity, log: LogFn) -> Job:
        """Return the job that a task instance must use, and stop any other job in its slot."""
        choosing = asyncio.create_task(self.next_job(identity, log))
        try:
            if not await ends_within(STORE_PATIENCE, choosing):
                # Only the store knows which id is next, but no job from before a clear has one.
                own_ids = set(map(identity.job_id, range(_MAX_RETIRED_IDS)))
                with suppress(KineticError):  # It is tried again below.
                    await self._stop_others(identity, own_ids, log)
            job = await choosing
        finally:
            choosing.cancel()

        async def stop_others() -> None:
            record = await in_thread(job.files.latest_record)
            # The try that submitted a job has already stopped the others.
            if not (record and await job.observer.has_succeeded(record)):
                await self._stop_others(identity, {job.files.job_id}, log)

        await retry_async(stop_others, log, REQUEST_POLICY)
        return job

    async def _stop_others(self, identity: Identity, kept: set[str], log: LogFn) -> None:
        slots = filter(None, {identity.slot, identity.former_slot})
        ids_by_slot = await asyncio.gather(*map(self.backend.find, slots))
        others = set().union(*ids_by_slot) - kept
        for other in others:
            log(f"Stopping {other}, which an earlier try of this task left behind")
        await asyncio.gather(*(self.job(other).stop(CLEARED, log=log) for other in others))

    async def next_job(self, identity: Identity, log: LogFn) -> Job:
        """Return the job that a task instance must use. This asks only the store."""

        def find() -> Job:
            jobs = (self.job(identity.job_id(retired)) for retired in itertools.count())
            return next(job for job in jobs if not _needs_new_id(job.files, identity))

        return await retry_in_thread(log, find)

    def last_job(self, identity: Identity) -> Job:
        """Return the job that a task instance submitted last. This call blocks."""
        retired = 0
        while self.job(identity.job_id(retired + 1)).files.latest_record():
            retired += 1
        return self.job(identity.job_id(retired))

    async def start(
        self, job: Job, request: Request, log: LogFn, *, may_wait: bool = True
    ) -> JobRecord:
        """Adopt an earlier try's job, reuse a cached result, or submit the job's next attempt.

        An adopted job stays at its original site, so watch it through ``locate``. After a cache
        hit the record has an ``origin``, and the job has ended.

        :param may_wait: Whether to wait for a job that is running an identical call, rather than
            raise ``DuplicateCall``.
        """
        files, stores = job.files, self.stores
        marking = retry_in_thread(log, earlier_jobs.mark_try, files, request.identity)
        adopted, _ = await asyncio.gather(self._adopt(job, log), marking)
        if adopted:
            return adopted
        seed = None
        if request.options.resume_source or request.identity.try_number > 1:
            point, seed = await retry_in_thread(log, resume.choose, request, files, stores, log)
            request = dataclasses.replace(request, resumed_from=point)
        while True:
            payload = await in_thread(build_payload, request, log)
            if payload.packed.shards:
                plan = await retry_in_thread(log, shard_listing.plan, payload, files, stores, log)
                payload = payload.with_shards(plan)
            if not request.options.uses_cache:
                return await submitting.submit_next(job, payload, self.site, log, seed)
            try:
                return await self._reuse_or_submit(job, payload, log, seed)
            except DuplicateCall as duplicate:
                log(f"Waiting for {duplicate.job_id}, which is running an identical call")
                if not may_wait:
                    raise
                await self.leases(duplicate.key).wait_until_free()

    async def _reuse_or_submit(
        self, job: Job, payload: Payload, log: LogFn, seed: resume.Seed | None
    ) -> JobRecord:
        lookup = Lookup(job.files, payload, self.stores, self.leases, log)
        found = await retry_async(lookup.run, log, REQUEST_POLICY)
        if isinstance(found, JobRecord):
            log(f"Cache hit: {found.cache_note}; outputs: {found.output_uri}")
            return found
        log(f"Cache miss; {found.note}")
        payload = payload.with_shards(found.shards or payload.shards)
        try:
            return await submitting.submit_next(
                job, payload, self.site, log, seed, cache_key=found.key, cache_note=found.note
            )
        except BaseException:
            if found.key:
                with suppress(KineticError):  # The lease expires anyway.
                    await self.leases(found.key).give_up(found.lease)
            raise

    async def _adopt(self, job: Job, log: LogFn) -> JobRecord | None:
        """Return the record of an earlier try's job, if that is alive or has succeeded."""

        async def find() -> JobRecord | None:
            earlier = await in_thread(job.files.latest_record)
            return earlier if earlier and await self._adopt_or_cancel(earlier, log) else None

        if record := await retry_async(find, log, REQUEST_POLICY):
            where = "" if record.place in (None, self.site.place) else f" to {record.place}"
            log(f"Attaching to {record.job_id}, which an earlier try submitted{where}")
        return record

    async def _adopt_or_cancel(self, record: JobRecord, log: LogFn) -> bool:
        """Return whether an earlier try's job is alive or has succeeded. If not, cancel it."""
        if await self.job(record.job_id).observer.has_succeeded(record):
            return True
        try:
            job = (await self.for_attempt(record)).job(record.job_id)
        except ConfigurationError as error:
            return await self._mark_lost(record, error, log)
        if not await job.has_failed(record):
            return True
        await job.backend.cancel(record)
        return False

    async def _mark_lost(self, record: JobRecord, error: ConfigurationError, log: LogFn) -> bool:
        """Mark an unreachable attempt as lost, and return whether it had already succeeded.

        Once it has an outcome, the attempt can store no more commits or outputs.
        """
        job = self.job(record.job_id)
        lost = Failure(Cause.LOST, f"The job is in {record.place}, which is out of reach: {error}")
        outcome = await job.settle(record, Status(Phase.ENDED, failure=lost))
        if outcome.failure == lost:
            log(f"{lost.message} If it still runs, delete the Job of {record.job_id} there.")
        return outcome.failure is None

    async def check(self) -> dict[str, str]:
        """Check the backend and store. Map each check's name to its problem, or '' if it passed."""
        problems = await self.backend.check()
        try:
            await in_thread(_check_store, self.store)
        except KineticError as error:
            return {**problems, "store": str(error)}
        return {**problems, "store": ""}


def _check_store(store: Store) -> None:
    """Raise unless the store can be written and listed, and lets only the first writer win."""
    probe = f"probes/{uuid.uuid4().hex}"
    store.create(probe, b"first")
    try:
        store.list("probes")
        store.create(probe, b"second")
        kept = store.read(probe)
    finally:
        store.delete(probe)
    if kept != b"first":
        raise ConfigurationError(
            f"The server of {store.uri} ignores conditional writes (If-None-Match), so two "
            "processes could each decide a job's outcome; upgrade it, or use another."
        )


def _builder(site: Site, credentials: Credentials, store: Store) -> Builder:
    if site.target != "gke":
        return DockerBuilder()
    try:
        from airflow_provider_kinetic.core.gcp.cloud_build import CloudBuilder
    except ImportError:
        raise missing_extra("gke", "Cloud Build") from None
    return CloudBuilder(site, functools.partial(credentials.google, site), store)


def _needs_new_id(files: JobFiles, identity: Identity) -> bool:
    """Return whether a job id cannot be reused: its job was stopped, or succeeded in this try."""
    record = files.latest_record()
    if record is None or (outcome := files.outcome(record.attempt)) is None:
        return False
    if outcome.failure:
        return outcome.failure.cause is Cause.STOPPED
    # Running the same try again, as `airflow tasks test` does, must produce a new result.
    return record.try_number >= identity.try_number


def _import_shared_libraries() -> None:
    """Import what the store's and the cluster's clients both need, before their threads do.

    Two threads that import different parts of a package at once can leave it broken for good.
    """
    with _IMPORTING:
        for name in ("urllib3", "requests", "google.auth", "google.auth.transport.requests"):
            importlib.import_module(name)
