"""Writes job output to task logs without blocking the triggerer's event loop.

All triggers log through one socket, which Airflow reads 4 KiB at a time between database queries. A
write to a full socket blocks.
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

# The rate limit for all jobs together: about half of what Airflow can read, which leaves room for
# other triggers.
CHARACTERS_PER_SECOND = 250_000
# Characters that Airflow's own fields add to each log entry.
_ENTRY_OVERHEAD = 400
_DRAIN_TIMEOUT = 60.0
_limiter = RateLimiter(CHARACTERS_PER_SECOND, burst=CHARACTERS_PER_SECOND / 2)


class TriggerLog(LogPacer):
    """Writes one trigger's log from a background thread, under a rate limit that all share."""

    def __init__(self) -> None:
        self._last_write: Future[None] | None = None

    def write(self, action: Callable[[], None]) -> None:
        """Queue a logging call on the writer thread, which runs calls in order."""
        # Airflow finds the trigger's log through context variables.
        self._last_write = threads("kinetic-log", 1).submit(contextvars.copy_context().run, action)

    async def flush(self) -> None:
        if self._last_write and not self._last_write.done():
            await asyncio.shield(asyncio.wrap_future(self._last_write))

    async def drain(self) -> None:
        """Wait until Airflow has read everything that was written.

        Airflow closes a trigger's log as soon as the trigger ends. Lines still in the socket then
        go to the triggerer's own log.
        """
        # Wait on the writer thread, so that other jobs cannot keep refilling the socket.
        self.write(_wait_until_read)
        await self.flush()

    async def entries(self, lines: Sequence[str]) -> AsyncGenerator[Sequence[str]]:
        """Yield one line per entry or, if that would exceed the rate limit, many per entry."""
        await self.flush()
        separate_size = _length(lines) + _ENTRY_OVERHEAD * len(lines)
        if _limiter.has_room_for(separate_size):
            await _limiter.take(separate_size)
            for line in lines:
                yield [line]
            return
        for batch in _batches(lines):
            await _limiter.take(_length(batch) + _ENTRY_OVERHEAD)
            yield batch
            await self.flush()


def _wait_until_read() -> None:
    """Block until the log socket's send queue is empty, for up to ``_DRAIN_TIMEOUT`` seconds."""
    socket: Any = getattr(structlog.get_config()["logger_factory"], "io", None)
    deadline = time.monotonic() + _DRAIN_TIMEOUT
    with suppress(OSError, TypeError, ValueError):  # Only a triggerer logs to a socket.
        # TIOCOUTQ returns the number of unread bytes, as a 4-byte integer.
        while any(fcntl.ioctl(socket, termios.TIOCOUTQ, bytes(4))) and time.monotonic() < deadline:
            time.sleep(0.01)


def _length(lines: Sequence[str]) -> int:
    return sum(map(len, lines)) + len(lines)


def _batches(lines: Sequence[str]) -> Iterator[Sequence[str]]:
    """Split lines into batches of up to ``MAX_LINE_LENGTH`` characters, never within a line."""
    start = length = 0
    for index, line in enumerate(lines):
        if length and length + len(line) > MAX_LINE_LENGTH:
            yield lines[start:index]
            start, length = index, 0
        length += len(line) + 1
    yield lines[start:]
