"""Restarting a job that was preempted.

A restart is two steps, each safe to repeat: recording the next attempt, and starting it.
"""

import time

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.backends.base import Backend, QuotaInUse
from airflow_provider_kinetic.runtime.contract.protocol import Failure, JobRecord
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles


async def record_next_attempt(files: JobFiles, preempted: JobRecord) -> JobRecord:
    """Write and return the record of the attempt that replaces a preempted one."""
    record = preempted.restarted(time.time())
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
