"""Staying with a job for its first seconds, as deferring would take longer than a short job."""

from __future__ import annotations

import asyncio
from contextlib import aclosing, suppress

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.backends.base import Phase, Status
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.monitor.log_relay import LogRelay
from airflow_provider_kinetic.core.monitor.status_recorder import StatusRecorder
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord

QUICK_FINISH_TIMEOUT = 5.0
# The store has a result a second or two before Kubernetes reports that its pod has ended.
_POLL_SECONDS = 0.15


async def succeeds_soon(job: Job, record: JobRecord, listener: Listener, reader: str) -> bool:
    """Settle a job that succeeds within seconds. Leave at once if it has anything to wait for."""
    if record.build or record.hosts > 1:
        return False
    relay = LogRelay(job.backend, job.files, record, reader, listener.line)
    status_recorder = StatusRecorder(job.files, record, record.submitted_at)
    watching = asyncio.create_task(_watch(job, record, relay, status_recorder))
    try:
        with suppress(KineticError, TimeoutError):  # A trigger has the patience for these.
            async with asyncio.timeout(QUICK_FINISH_TIMEOUT):
                while True:
                    is_over = bool((await asyncio.wait([watching], timeout=_POLL_SECONDS))[0])
                    if (result := await in_thread(job.files.result, record.attempt, 0)) or is_over:
                        break
                if result and not result.failure:
                    await job.settle(record, Status(Phase.ENDED))
                    return True
        return False
    finally:
        watching.cancel()
        await asyncio.gather(
            watching, relay.close(), status_recorder.finish(), return_exceptions=True
        )


async def _watch(
    job: Job, record: JobRecord, relay: LogRelay, status_recorder: StatusRecorder
) -> None:
    await relay.load_cursor()
    async with aclosing(job.backend.watch(record)) as statuses:
        async for status in statuses:
            if status.reason:
                return
            status_recorder.add(status)
            if status.phase is Phase.RUNNING:
                relay.follow()
