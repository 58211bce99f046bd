"""The progress of a job with ``Shards``, from its workers' heartbeats."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract import shards
from airflow_provider_kinetic.runtime.contract.protocol import Failure, JobRecord
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.shards import Progress, WorkerState
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, read_or_none

LOG_INTERVAL = 30.0
# Seconds after its last heartbeat for which a worker counts towards the rate.
_SILENCE_SECONDS = 60.0


async def workers(files: JobFiles, attempt: int) -> dict[int, WorkerState]:
    """Return the last heartbeat of each of an attempt's workers, by its number."""
    numbers = await in_thread(shards.worker_numbers, files, attempt)
    keys = (shards.worker_key(files, attempt, number) for number in numbers)
    found = await asyncio.gather(
        *(in_thread(read_or_none, files.store, WorkerState, k) for k in keys)
    )
    return {number: state for number, state in zip(numbers, found, strict=True) if state}


async def read(files: JobFiles, record: JobRecord) -> Progress:
    """Return the progress up to an attempt. Until the end it lacks a lost worker's last shards."""
    key = shards.progress_key(files, record.attempt)
    if final := await in_thread(read_or_none, files.store, Progress, key):
        return final
    attempts = await asyncio.gather(*(workers(files, n + 1) for n in range(record.attempt)))
    states = [state for attempt in attempts for state in attempt.values()]
    own, oldest = attempts[-1].values(), time.time() - _SILENCE_SECONDS
    busy = [each for each in own if each.is_mapping and each.saved_at > max(oldest, each.ready_at)]
    return Progress(
        total=record.shards,
        done=min(record.shards, sum(each.done for each in states)),
        reused=min(record.shards, sum(each.reused for each in states)),
        failed=sum(each.failed for each in own),
        workers=len(busy),
        rate=sum((each.done + each.failed) / (each.saved_at - each.ready_at) for each in busy),
    )


def host_numbers(files: JobFiles, record: JobRecord) -> list[int]:
    """Return the numbers under which an attempt's hosts or workers store their logs and use."""
    if record.shards:
        return shards.worker_numbers(files, record.attempt)
    return list(range(record.hosts))


async def live_hosts(files: JobFiles, record: JobRecord) -> list[int]:
    """Return the hosts of a running attempt that can be asked, and raise if there is none."""
    if not record.shards:
        return list(range(record.hosts))
    if not (live := live_workers(await workers(files, record.attempt))):
        raise KineticError(f"No worker of {record.job_id} has started or is left; see its log.")
    return live


def live_workers(states: dict[int, WorkerState]) -> list[int]:
    """Return the workers that have neither left nor fallen silent."""
    oldest = time.time() - _SILENCE_SECONDS
    return [n for n, each in states.items() if not each.has_ended and each.saved_at > oldest]


async def log_periodically(files: JobFiles, record: JobRecord, log: LogFn) -> None:
    """Log the progress whenever more shards are finished, but seldom."""
    last, delay = (0, 0), LOG_INTERVAL / 6
    while True:
        await asyncio.sleep(delay)
        with suppress(KineticError):
            progress = await read(files, record)
            if (progress.done, progress.failed) != last and progress.seconds_left is not None:
                last, delay = (progress.done, progress.failed), LOG_INTERVAL
                log(str(progress))


async def fatal_crash(
    files: JobFiles, attempt: int, crashes: Mapping[int, Failure]
) -> Failure | None:
    """Return the failure of a worker that crashed outside ``map``, as its replacement would too."""
    for number, failure in crashes.items():
        state = await in_thread(files.read, WorkerState, shards.worker_key(files, attempt, number))
        if state is None or not (state.is_mapping or state.has_ended):
            return failure
    return None
