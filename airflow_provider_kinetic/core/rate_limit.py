"""Limits on how fast lines are logged and work is started."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Sequence

# How many lines to pass on before yielding to the event loop.
_LINES_PER_YIELD = 20


class LogPacer:
    """Controls how fast lines are written to a log. This base class sets no limit."""

    async def entries(self, lines: Sequence[str]) -> AsyncGenerator[Sequence[str]]:
        """Yield the lines grouped into log entries, each when it may be written."""
        for count, line in enumerate(lines, 1):
            yield [line]
            if count % _LINES_PER_YIELD == 0:
                await asyncio.sleep(0)

    async def flush(self) -> None:
        """Wait until every entry passed to the log has been written."""


UNPACED = LogPacer()


class RateLimiter:
    """A token bucket: admits callers in order at ``per_second``, with bursts up to ``burst``."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._rate = per_second
        self._burst_seconds = burst / per_second
        self._booked_until = -math.inf

    def has_room_for(self, amount: float) -> bool:
        """Return whether ``amount`` tokens are available without waiting."""
        return self._free_at() + amount / self._rate <= time.monotonic()

    async def take(self, amount: float = 1) -> None:
        """Reserve ``amount`` tokens, and wait until all earlier reservations are paid off."""
        start_at = self._free_at()
        self._booked_until = start_at + amount / self._rate
        await asyncio.sleep(start_at - time.monotonic())

    def _free_at(self) -> float:
        return max(self._booked_until, time.monotonic() - self._burst_seconds)
