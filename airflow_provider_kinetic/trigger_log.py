"""Writing jobs' lines to their tasks' logs without blocking a triggerer's event loop.

All its triggers log through one socket, which Airflow reads 4 KiB at a time between database
queries. Whoever finds it full is blocked.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import os
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from airflow_provider_kinetic.runtime.terminal import MAX_LINE_LENGTH

# About half of what Airflow reads, which leaves room for the other triggers.
CHARACTERS_A_SECOND = 250_000
_BURST_SECONDS = 0.5
# The fields that Airflow adds to an entry.
_ENTRY_OVERHEAD = 400


class _Socket:
    def __init__(self) -> None:
        self.writer = ThreadPoolExecutor(1, thread_name_prefix="kinetic-log")
        self._booked_until = 0.0

    def has_room_for(self, characters: int) -> bool:
        return self._free_at() + characters / CHARACTERS_A_SECOND <= time.monotonic()

    async def take_turn(self, characters: int) -> None:
        turn = self._free_at()
        self._booked_until = turn + characters / CHARACTERS_A_SECOND
        await asyncio.sleep(turn - time.monotonic())

    def _free_at(self) -> float:
        return max(self._booked_until, time.monotonic() - _BURST_SECONDS)


@functools.cache
def _socket(_process_id: int) -> _Socket:
    return _Socket()


class TriggerLog:
    """One trigger's share of the socket."""

    def __init__(self) -> None:
        self._socket = _socket(os.getpid())
        self._last_write: Future[None] | None = None

    def write(self, action: Callable[[], None]) -> None:
        # The context tells Airflow whose log this is.
        self._last_write = self._socket.writer.submit(contextvars.copy_context().run, action)

    async def flush(self) -> None:
        if self._last_write and not self._last_write.done():
            await asyncio.shield(asyncio.wrap_future(self._last_write))

    async def pace(self, lines: Sequence[str]) -> AsyncGenerator[Sequence[str]]:
        """Yield each line alone or, when they come too fast for that, many as one entry."""
        has_room = self._socket.has_room_for(_length(lines) + _ENTRY_OVERHEAD * len(lines))
        for entry in ([line] for line in lines) if has_room else _bundles(lines):
            await self._socket.take_turn(_length(entry) + _ENTRY_OVERHEAD)
            await self.flush()
            yield entry


def _length(lines: Sequence[str]) -> int:
    return sum(map(len, lines)) + len(lines)


def _bundles(lines: Sequence[str]) -> Iterator[Sequence[str]]:
    start = length = 0
    for index, line in enumerate(lines):
        if length and length + len(line) > MAX_LINE_LENGTH:
            yield lines[start:index]
            start, length = index, 0
        length += len(line) + 1
    yield lines[start:]
