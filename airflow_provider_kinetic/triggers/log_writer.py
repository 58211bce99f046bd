"""Writing jobs' lines to their tasks' logs without blocking a triggerer's event loop.

All its triggers log through one socket, which Airflow reads 4 KiB at a time between database
queries. Whoever finds it full is blocked.
"""

from __future__ import annotations

import asyncio
import contextvars
import fcntl
import termios
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import structlog

from airflow_provider_kinetic.core.aio import threads
from airflow_provider_kinetic.core.rate_limit import LogPacer, RateLimiter
from airflow_provider_kinetic.runtime.process.terminal import MAX_LINE_LENGTH

# About half of what Airflow reads, which leaves room for the other triggers.
CHARACTERS_A_SECOND = 250_000
# The fields that Airflow adds to an entry.
_ENTRY_OVERHEAD = 400
_DRAIN_TIMEOUT = 60.0
_socket = RateLimiter(CHARACTERS_A_SECOND, burst=CHARACTERS_A_SECOND / 2)


class TriggerLog(LogPacer):
    """One trigger's share of the socket."""

    def __init__(self) -> None:
        self._last_write: Future[None] | None = None

    def write(self, action: Callable[[], None]) -> None:
        # The context tells Airflow whose log this is.
        self._last_write = threads("kinetic-log", 1).submit(contextvars.copy_context().run, action)

    async def flush(self) -> None:
        if self._last_write and not self._last_write.done():
            await asyncio.shield(asyncio.wrap_future(self._last_write))

    async def drain(self) -> None:
        """Wait until Airflow has read all that was written.

        It closes a trigger's log as soon as it hears that the trigger has ended, and lines that are
        still in the socket then go to the triggerer's own log.
        """
        # In the writers' thread, so that other jobs' lines cannot keep the socket from emptying.
        self.write(_wait_until_read)
        await self.flush()

    async def entries(self, lines: Sequence[str]) -> AsyncGenerator[Sequence[str]]:
        """Yield each line alone or, when they come too fast for that, many as one entry."""
        await self.flush()
        if _socket.has_room_for(apart := _length(lines) + _ENTRY_OVERHEAD * len(lines)):
            await _socket.take(apart)
            for line in lines:
                yield [line]
            return
        for bundle in _bundles(lines):
            await _socket.take(_length(bundle) + _ENTRY_OVERHEAD)
            yield bundle
            await self.flush()


def _wait_until_read() -> None:
    socket: Any = getattr(structlog.get_config()["logger_factory"], "io", None)
    give_up_at = time.monotonic() + _DRAIN_TIMEOUT
    with suppress(OSError, TypeError, ValueError):  # Outside a triggerer, the log is no socket.
        while (
            any(fcntl.ioctl(socket, termios.TIOCOUTQ, bytes(4))) and time.monotonic() < give_up_at
        ):
            time.sleep(0.01)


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
