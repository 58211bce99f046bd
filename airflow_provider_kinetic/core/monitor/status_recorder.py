"""Leaving what a watcher sees in the store, for those who cannot ask the backend."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from contextlib import suppress

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.backends.base import Phase, Status
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord, SchedulingStatus
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

_LAST_WRITE_SECONDS = 2.0


class StatusRecorder:
    """It writes in the background and gives up easily: a slow store must not hold up the watch."""

    def __init__(self, files: JobFiles, record: JobRecord, waiting_since: float) -> None:
        self._files = files
        self._attempt = record.attempt
        self._written = SchedulingStatus()
        self._first_running_at: float | None = None
        self._latest = SchedulingStatus(built_at=waiting_since if record.build else 0.0)
        self._writer: asyncio.Task[None] | None = None

    def add(self, status: Status) -> None:
        seen = self._latest
        is_running = status.phase is Phase.RUNNING
        self._latest = dataclasses.replace(
            seen,
            reason=status.reason,
            placed_at=status.placed_at or seen.placed_at,
            running_at=seen.running_at or (time.time() if is_running else 0.0),
        )
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write())

    async def finish(self) -> None:
        if self._writer:
            await asyncio.wait([self._writer], timeout=_LAST_WRITE_SECONDS)

    async def _write(self) -> None:
        with suppress(KineticError):
            while (latest := self._latest) != self._written:
                if self._first_running_at is None:  # Another watcher may have come before.
                    earlier = await in_thread(self._files.scheduling_status, self._attempt)
                    self._first_running_at = earlier.running_at
                running_at = self._first_running_at or latest.running_at
                merged = dataclasses.replace(latest, running_at=running_at)
                await in_thread(self._files.write_scheduling_status, self._attempt, merged)
                self._written = latest
