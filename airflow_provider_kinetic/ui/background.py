"""Reading that all viewers share, and that leaves the API server free for tasks' heartbeats."""

from __future__ import annotations

import asyncio
import functools
import itertools
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

log = logging.getLogger(__name__)

_JOBS_AT_ONCE = 4
# Seconds after which what was read is too old to be shown without a word.
_OUTDATED_AFTER = 180.0
# A reading that begins this many seconds late has had no viewer, and the last one is outdated.
_LATE_SECONDS = 15.0


@functools.lru_cache(1000)
def warn_once(problem: str) -> None:
    log.warning("For the Kinetic page: %r", problem)


class Reading:
    """Calls a function in a thread for which nobody waits, with a pause between two calls."""

    def __init__(self, read: Callable[[], None], pause: float) -> None:
        self.has_failed = self._is_late = False
        self._read, self._pause = read, pause
        self.read_at = self._due_at = 0.0
        self._is_running = threading.Lock()

    @property
    def is_outdated(self) -> bool:
        return self._is_late or time.time() - self.read_at > _OUTDATED_AFTER

    def refresh(self, *, is_urgent: bool = False) -> None:
        is_due = time.time() >= self._due_at or (is_urgent and not self.has_failed)
        if is_due and self._is_running.acquire(blocking=False):
            self._is_late = time.time() > self._due_at + _LATE_SECONDS
            threading.Thread(target=self._run, name="kinetic-page", daemon=True).start()

    def _run(self) -> None:
        began = time.time()
        try:
            self._read()
            self.read_at, self.has_failed, self._is_late = time.time(), False, False
        except Exception as error:
            if not self.has_failed:
                log.warning("The Kinetic page cannot be refreshed: %r", error)
            self.has_failed = True
        # A store with many jobs is read less often.
        self._due_at = time.time() + self._pause + min(3 * (time.time() - began), 60)
        self._is_running.release()


async def paced(steps: Iterable[Awaitable[Any]]) -> list[Any]:
    """Await a few steps at a time, and rest for half of the time and two thirds of a core."""
    results, remaining = [], iter(steps)
    while batch := list(itertools.islice(remaining, _JOBS_AT_ONCE)):
        began, cpu_seconds = time.monotonic(), time.process_time()
        results += await asyncio.gather(*batch)
        await asyncio.sleep(max(time.monotonic() - began, 2 * (time.process_time() - cpu_seconds)))
    return results
