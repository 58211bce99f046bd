"""Doing things no faster than they can be taken."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Sequence

_LINES_A_TURN = 20


class LogPacer:
    """How fast a log takes lines. This one takes each at once."""

    async def entries(self, lines: Sequence[str]) -> AsyncGenerator[Sequence[str]]:
        """Hand the lines back as the entries that the log can take, when it can take them."""
        for count, line in enumerate(lines, 1):
            yield [line]
            if count % _LINES_A_TURN == 0:
                await asyncio.sleep(0)

    async def flush(self) -> None:
        """Wait until all that the log was given is written."""


UNPACED = LogPacer()


class RateLimiter:
    """Lets callers through in turn at a steady rate, and at once while there is little to do."""

    def __init__(self, a_second: float, burst: float) -> None:
        self._rate = a_second
        self._burst_seconds = burst / a_second
        self._booked_until = -math.inf

    def has_room_for(self, amount: float) -> bool:
        return self._free_at() + amount / self._rate <= time.monotonic()

    async def take(self, amount: float = 1) -> None:
        turn = self._free_at()
        self._booked_until = turn + amount / self._rate
        await asyncio.sleep(turn - time.monotonic())

    def _free_at(self) -> float:
        return max(self._booked_until, time.monotonic() - self._burst_seconds)
