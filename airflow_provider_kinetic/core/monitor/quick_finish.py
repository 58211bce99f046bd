"""Waits a few seconds for a job before deferring, because deferring is slower than a short job."""

from __future__ import annotations

import asyncio
from contextlib import aclosing, suppress

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.backends.base import Phase, Status
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.listener import Listener
from airflow_provider_kinetic.core.monitor.log_relay import LogRelay
from airflow_provider_kinetic.core.monitor.observer import StatusRecorder
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord

# Seconds that the worker waits before it defers.
QUICK_FINISH_TIMEOUT = 5.0
# How often to poll the store, which has a result a second or two before Kubernetes reports it.
_POLL_SECONDS = 0.05


async def succeeds_soon(job: Job, record: JobRecord, listener: Listener, reader: str) -> bool:
    """Return whether the job succeeds within a few seconds, and if so store its outcome.

    Return False at once for several hosts or shards, or a wait for an image, a node or a queue.
    """
    if record.build or record.hosts > 1 or record.shards:
        return False
    relay = LogRelay(job.backend, job.files, record, reader, listener.line)
    recorder = StatusRecorder(job.files, record, record.submitted_at, job.pin_image)
    watching = asyncio.create_task(_watch(job, record, relay, recorder))
    try:
        with suppress(KineticError, TimeoutError):  # The trigger takes over, and retries errors.
            async with asyncio.timeout(QUICK_FINISH_TIMEOUT):
                while True:
                    done, _ = await asyncio.wait([watching], timeout=_POLL_SECONDS)
                    result = await in_thread(job.files.result, record.attempt, 0)
                    if result or done:
                        break
                if result and not result.failure:
                    await job.settle(record, Status(Phase.ENDED))
                    return True
        return False
    finally:
        watching.cancel()
        await asyncio.gather(watching, relay.close(), recorder.finish(), return_exceptions=True)


async def _watch(job: Job, record: JobRecord, relay: LogRelay, recorder: StatusRecorder) -> None:
    """Relay the log and record statuses, until the attempt ends or reports a reason to wait."""
    await relay.load_cursor()
    async with aclosing(job.backend.watch(record)) as statuses:
        async for status in statuses:
            if status.reason:
                return
            recorder.add(status)
            if status.phase is Phase.RUNNING:
                relay.follow()
