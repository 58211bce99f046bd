"""Fitting a job's lines to what a log can take.

Airflow spends about a millisecond on an entry whatever its length, and a triggerer's event loop
blocks once it is a few hundred behind.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator, Sequence

from airflow_provider_kinetic.runtime.terminal import MAX_LINE_LENGTH

# Also how many may come at once after a quiet second.
ENTRIES_A_SECOND = 200
_ENTRIES_A_TURN = 20


class Pace:
    def __init__(self) -> None:
        self._allowance = float(ENTRIES_A_SECOND)
        self._counted_at = time.monotonic()

    async def entries(self, lines: Sequence[str]) -> AsyncGenerator[Sequence[str]]:
        """Yield each line alone or, when they come too fast for that, many together."""
        entries = ([line] for line in lines) if len(lines) <= self._left() else _bundles(lines)
        for count, entry in enumerate(entries):
            if (missing := 1 - self._left()) > 0 or count % _ENTRIES_A_TURN == 0:
                await asyncio.sleep(missing / ENTRIES_A_SECOND)
            self._allowance -= 1
            yield entry

    def _left(self) -> float:
        now = time.monotonic()
        earned, self._counted_at = (now - self._counted_at) * ENTRIES_A_SECOND, now
        self._allowance = min(self._allowance + earned, ENTRIES_A_SECOND)
        return self._allowance


def _bundles(lines: Sequence[str]) -> Iterator[Sequence[str]]:
    start = length = 0
    for index, line in enumerate(lines):
        if length and length + len(line) > MAX_LINE_LENGTH:
            yield lines[start:index]
            start, length = index, 0
        length += len(line) + 1
    yield lines[start:]
