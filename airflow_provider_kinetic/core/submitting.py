"""Submitting one attempt of a job: its image, its record and provenance, and then its launch."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from airflow_provider_kinetic.core.aio import in_thread, retry_async, retry_in_thread
from airflow_provider_kinetic.core.backends.base import QuotaInUse, Submission
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.images.builds import ensure_image
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.payload.build import Payload
from airflow_provider_kinetic.core.provenance import recording
from airflow_provider_kinetic.core.submit import resume, stored_submission
from airflow_provider_kinetic.core.submit.pins import with_image_digests
from airflow_provider_kinetic.core.submit.prepare import prepare, start_messages
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import Failure, JobRecord, SchedulingStatus
from airflow_provider_kinetic.runtime.contract.retry import REQUEST_POLICY, LogFn, Unavailable

_Saver = Callable[[Submission], None]

# How long others may assume that a worker which waits for quota is still trying to submit.
_STILL_SUBMITTING_SECONDS = 60


async def submit_next(
    job: Job, payload: Payload, site: Site, log: LogFn, seed: resume.Seed | None, **facts: Any
) -> JobRecord:
    """Submit the job's next attempt, and return its record, which has these fields too."""

    async def plan() -> Submission:
        earlier = await in_thread(job.files.latest_record)
        attempt = earlier.attempt + 1 if earlier else 1
        location = site.recorded(await job.backend.fingerprint())
        with_facts = functools.partial(prepare, location=location, **facts)
        submission = await in_thread(with_facts, payload, job.files, attempt, job.stores, log)
        return await _with_image(job, submission, log)

    save_provenance = recording.begin(payload, job.files, job.stores)
    planned = await retry_async(plan, log, REQUEST_POLICY)
    if seed:
        log(f"Resuming from {seed.point}")
        await retry_in_thread(log, seed.copy_to, job.files, log)
        # The time of the copy does not count as waiting for a node.
        record = dataclasses.replace(planned.record, submitted_at=time.time())
        planned = dataclasses.replace(planned, record=record)

    def save_submission(_: Submission) -> None:
        stored_submission.write(job.files, stored_submission.without_secrets(payload, planned))

    await submit(job, planned, log, [save_provenance, save_submission])
    return planned.record


async def submit(job: Job, submission: Submission, log: LogFn, savers: Sequence[_Saver]) -> None:
    """Start an attempt that is prepared. If the backend refuses it, the job has failed.

    :param savers: Blocking functions that store the attempt's provenance, beside its record.
    """
    for message in start_messages(submission, job.backend):
        log(message)
    try:
        await _submit_within_quota(job, submission, log, savers)
    except Unavailable:
        raise
    except KineticError as error:
        try:
            await job.stop(Failure.of(error))
        finally:  # The cleanup may fail for the same reason. The first error is more useful.
            raise error from None


async def _submit_within_quota(
    job: Job, submission: Submission, log: LogFn, savers: Sequence[_Saver]
) -> None:
    """Write the attempt's record and provenance, and submit it once no quota is in use."""
    files, record = job.files, submission.record
    has_waited = False

    async def try_once() -> None:
        nonlocal has_waited
        saving = (in_thread(save, submission) for save in savers)
        await asyncio.gather(in_thread(files.write_record, record), *saving)
        try:
            await job.backend.submit(await in_thread(with_image_digests, submission, files))
        except QuotaInUse as error:
            if timeout := error.timeout_error(record):
                raise timeout from None
            has_waited = True
            until = time.time() + _STILL_SUBMITTING_SECONDS
            status = SchedulingStatus(reason=str(error), submitting_until=until)
            await in_thread(files.write_scheduling_status, record.attempt, status)
            raise
        if has_waited:
            await in_thread(files.write_scheduling_status, record.attempt, SchedulingStatus())

    await retry_async(try_once, log, REQUEST_POLICY)


async def _with_image(job: Job, submission: Submission, log: LogFn) -> Submission:
    """Build each choice's image, or start its build. Return the updated submission."""
    if submission.recipe is None:
        return submission
    assert job.builder is not None
    builder = await in_thread(job.builder)
    builds: dict[str, str | None] = {}
    for each in (submission, *submission.alternatives):
        if each.recipe and each.image not in builds:
            builds[each.image] = await ensure_image(each.recipe, builder, job.files.store, log)
    choices = [
        dataclasses.replace(choice, build=builds[each.image])
        for choice, each in zip(submission.record.choices, submission.alternatives, strict=True)
    ]
    # Reset submitted_at so that the time spent here does not count as waiting for a node.
    record = dataclasses.replace(
        submission.record,
        build=builds[submission.image],
        choices=choices,
        submitted_at=time.time(),
    )
    return dataclasses.replace(submission, record=record)
