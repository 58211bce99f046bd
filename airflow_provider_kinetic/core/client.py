"""Starting jobs at one site, and finding them again."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import itertools
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from airflow_provider_kinetic.core.backends.base import Backend, Submission
from airflow_provider_kinetic.core.backends.local import LocalBackend
from airflow_provider_kinetic.core.extras import needs_gke
from airflow_provider_kinetic.core.identity import Identity
from airflow_provider_kinetic.core.images import turns
from airflow_provider_kinetic.core.images.base import Builder
from airflow_provider_kinetic.core.images.tools import ToolBuilder
from airflow_provider_kinetic.core.lifecycle import OUTAGE_PATIENCE, Job
from airflow_provider_kinetic.core.profile import Site
from airflow_provider_kinetic.core.rehearsal import uses_gpu
from airflow_provider_kinetic.core.submission import Request, prepare
from airflow_provider_kinetic.core.waiting import offload, ride_out
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.environments import cache_root
from airflow_provider_kinetic.runtime.layout import JobFiles
from airflow_provider_kinetic.runtime.outages import Say, Unavailable
from airflow_provider_kinetic.runtime.protocol import Cause, Failure, JobRecord
from airflow_provider_kinetic.runtime.stores import CloudStorage, Store, is_bucket_uri, open_store

if TYPE_CHECKING:
    from airflow_provider_kinetic.core.backends.kubernetes.api import Endpoint


class Credentials(Protocol):
    """Both may block. They are called when first needed, and again after a refusal."""

    def google(self, site: Site) -> Any:
        """Return Google credentials, or None for the environment's."""

    def cluster(self, site: Site) -> Endpoint: ...


@dataclass(frozen=True)
class Client:
    site: Site
    service: CloudStorage
    store: Store
    backend: Backend
    builder: Callable[[], Builder]

    @classmethod
    def connect(cls, site: Site, credentials: Credentials) -> Client:
        service = CloudStorage(functools.partial(credentials.google, site), site.storage_emulator)
        backend: Backend
        if site.is_local:
            home = cache_root() if is_bucket_uri(site.store) else Path(site.store)
            backend = LocalBackend(home / "processes")
        else:
            from airflow_provider_kinetic.core.backends.kubernetes.backend import KubernetesBackend

            backend = KubernetesBackend(
                site.namespace, functools.partial(credentials.cluster, site)
            )
        store = open_store(site.store, service)
        builder = functools.cache(lambda: _builder(site, credentials, store))
        return cls(site, service, store, backend, builder)

    def job(self, job_id: str) -> Job:
        return Job(JobFiles(self.store, job_id), self.backend, self.builder)

    async def claim(self, identity: Identity, say: Say) -> Job:
        """Return the one job that an identity may use, having stopped any other in its slot."""

        async def claim() -> Job:
            for retired in itertools.count():
                job = self.job(identity.job_id(retired))
                if not await offload(_is_spent, job.files, identity):
                    break
            slots = filter(None, {identity.slot, identity.former_slot})
            found = await asyncio.gather(*map(self.backend.find, slots))
            for other in set().union(*found) - {job.files.job_id}:
                say(f"Stopping {other}, which an earlier try of this task left behind")
                await self.job(other).stop()
            return job

        return await ride_out(claim, say, OUTAGE_PATIENCE)

    def last_job(self, identity: Identity) -> Job:
        """Return the job that an identity last submitted. It blocks."""
        jobs = (self.job(identity.job_id(retired)) for retired in itertools.count())
        return next(
            job for job, later in itertools.pairwise(jobs) if not later.files.latest_record()
        )

    async def start(self, job: Job, request: Request, say: Say) -> JobRecord:
        """Adopt the job if it is alive or has succeeded; otherwise submit its next attempt."""

        async def plan() -> Submission | JobRecord:
            if earlier := await offload(job.files.latest_record):
                if await job.failure_so_far(earlier) is None:
                    return earlier
                await self.backend.cancel(earlier)
            attempt = earlier.attempt + 1 if earlier else 1
            submission = await offload(prepare, request, job.files, attempt, self.service, say)
            return await self._with_image(submission, say)

        async def submit(submission: Submission) -> None:
            await offload(job.files.write_record, submission.record)
            await self.backend.submit(submission)

        planned = await ride_out(plan, say, OUTAGE_PATIENCE)
        if isinstance(planned, JobRecord):
            say(f"Attaching to {planned.job_id}, which an earlier try submitted")
            return planned
        for message in _announcements(planned):
            say(message)
        try:
            await ride_out(lambda: submit(planned), say, OUTAGE_PATIENCE)
        except Unavailable:
            raise
        except KineticError as error:
            try:
                await job.stop(Failure.of(error))
            finally:  # What refused the job may refuse to remove it, and the first error says more.
                raise error from None
        return planned.record

    async def _with_image(self, submission: Submission, say: Say) -> Submission:
        if submission.recipe is None:
            return submission
        builder = await offload(self.builder)
        build = await turns.provide(submission.recipe, builder, self.store, say)
        # The wait for a node begins now.
        record = dataclasses.replace(submission.record, build=build, submitted_at=time.time())
        return dataclasses.replace(submission, record=record)

    async def check(self) -> dict[str, str]:
        """Return each thing that jobs need, with what is wrong with it or else ''."""
        findings, probe = await self.backend.check(), f"probes/{uuid.uuid4().hex}"
        try:
            await offload(self.store.write, probe, b"")
            await offload(self.store.list, "probes")
            await offload(self.store.delete, probe)
        except KineticError as error:
            return {**findings, "store": str(error)}
        return {**findings, "store": ""}


def _builder(site: Site, credentials: Credentials, store: Store) -> Builder:
    if site.target != "gke":
        return ToolBuilder()
    try:
        from airflow_provider_kinetic.core.images.cloud import CloudBuilder
    except ImportError:
        raise needs_gke("Cloud Build") from None
    return CloudBuilder(site, functools.partial(credentials.google, site), store)


def _is_spent(files: JobFiles, identity: Identity) -> bool:
    record = files.latest_record()
    if record is None or (outcome := files.outcome(record.attempt)) is None:
        return False
    if outcome.failure:
        return outcome.failure.cause is Cause.STOPPED
    # The same try run again, as by `airflow tasks test`, wants a new result.
    return record.try_number >= identity.try_number


def _announcements(submission: Submission) -> list[str]:
    record, hardware, site = submission.record, submission.options.hardware, submission.profile.site
    attempt = f", attempt {record.attempt}," if record.attempt > 1 else ""
    where = "this machine"
    if not site.is_local:
        where = f"{hardware} in the namespace {site.namespace}, from the image {submission.image}"
    messages = [f"Starting {record.job_id}{attempt} on {where}; outputs: {record.output_uri}"]
    if site.is_local and hardware.kind != "cpu":
        real = uses_gpu(hardware)
        devices = "its GPU" if real else f"{hardware.chips_per_host} virtual CPU device(s) each"
        messages.append(
            f"Rehearsing {hardware} on this machine: {hardware.hosts} process(es) with {devices}"
        )
    messages += [
        f"capture_env_vars: nothing on this worker matches {pattern}"
        for pattern in submission.variables.unmatched
    ]
    return messages
