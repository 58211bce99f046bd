"""Restarting a job that was preempted, or moves to another accelerator or memory size.

A restart is two steps, each safe to repeat: recording the next attempt, and starting it.
"""

import time
from dataclasses import replace

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.backends.base import Backend, QuotaInUse
from airflow_provider_kinetic.core.monitor import fallback
from airflow_provider_kinetic.runtime.contract.protocol import Failure, JobRecord
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles


async def record_next_attempt(files: JobFiles, ended: JobRecord, failure: Failure) -> JobRecord:
    """Write and return the record of the attempt that follows one which is to restart."""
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


async def start_next_attempt(backend: Backend, record: JobRecord) -> Failure | None:
    """Start a restart that is recorded. Return its failure if it has waited too long for quota."""
    try:
        await backend.restart(record)
    except QuotaInUse as error:
        if timeout := error.timeout_error(record):
            return Failure.of(timeout)
        raise
    return None
