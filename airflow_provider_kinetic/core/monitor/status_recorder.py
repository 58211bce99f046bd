"""Saves an attempt's scheduling status to the store, for readers without access to the backend."""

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

_FINAL_WRITE_TIMEOUT = 2.0


class StatusRecorder:
    """Records why an attempt is waiting, and when it was scheduled and started.

    Writes run in the background and their errors are ignored, so that a slow store cannot delay the
    watcher.
    """

    def __init__(self, files: JobFiles, record: JobRecord, waiting_since: float) -> None:
        self._files = files
        self._attempt = record.attempt
        self._written = SchedulingStatus()
        self._first_running_at: float | None = None
        self._latest = SchedulingStatus(built_at=waiting_since if record.build else 0.0)
        self._writer: asyncio.Task[None] | None = None

    def add(self, status: Status) -> None:
        """Record a new status from the backend, without waiting for the write."""
        previous = self._latest
        is_running = status.phase is Phase.RUNNING
        self._latest = dataclasses.replace(
            previous,
            reason=status.reason,
            placed_at=status.placed_at or previous.placed_at,
            running_at=previous.running_at or (time.time() if is_running else 0.0),
        )
        if self._writer is None or self._writer.done():
            self._writer = asyncio.create_task(self._write())

    async def finish(self) -> None:
        """Wait briefly for the write in progress."""
        if self._writer:
            await asyncio.wait([self._writer], timeout=_FINAL_WRITE_TIMEOUT)

    async def _write(self) -> None:
        with suppress(KineticError):
            while (latest := self._latest) != self._written:
                if self._first_running_at is None:  # Keep an earlier watcher's start time.
                    earlier = await in_thread(self._files.scheduling_status, self._attempt)
                    self._first_running_at = earlier.running_at
                running_at = self._first_running_at or latest.running_at
                merged = dataclasses.replace(latest, running_at=running_at)
                await in_thread(self._files.write_scheduling_status, self._attempt, merged)
                self._written = latest
