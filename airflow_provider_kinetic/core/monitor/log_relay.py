"""Passing a job's log on, each line once and in order, whatever its stream repeats or drops."""

from __future__ import annotations

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.backends.base import Backend
from airflow_provider_kinetic.core.rate_limit import UNPACED, LogPacer
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import Cursor, JobRecord
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, read_cursor
from airflow_provider_kinetic.runtime.process.log import SAVE_INTERVAL, parse_line

log = logging.getLogger(__name__)

CURSOR_INTERVAL = 3.0
# Long enough for the runner to save the lines that a stream dropped.
GAP_TIMEOUT = 3 * SAVE_INTERVAL
_GAP_RETRY = 1.0


class LogRelay:
    def __init__(
        self,
        backend: Backend,
        files: JobFiles,
        record: JobRecord,
        reader: str | None,
        emit: Callable[[str], None],
        pacer: LogPacer = UNPACED,
    ) -> None:
        self._backend = backend
        self._files = files
        self._record = record
        self._emit = emit
        self._pacer = pacer
        self._cursor_key = files.cursor_key(record.attempt, reader) if reader else None
        self._shown = [0] * record.hosts
        self._saved = list(self._shown)
        self._being_shown = 0
        self._followers: list[asyncio.Task[None]] = []
        self._saver: asyncio.Task[None] | None = None

    async def load_cursor(self) -> None:
        if self._cursor_key:
            store, hosts = self._files.store, self._record.hosts
            self._shown = await in_thread(read_cursor, store, self._cursor_key, hosts, self._emit)
            self._saved = list(self._shown)

    def follow(self) -> None:
        if not self._followers:
            hosts = range(self._record.hosts)
            self._followers = [asyncio.create_task(self._follow(host)) for host in hosts]
            self._saver = asyncio.create_task(self._save_periodically())

    async def drain(self, patience: float) -> None:
        """Give an ended attempt's streams a moment to end, and longer while they bring lines."""
        self.follow()
        before = None
        while self._shown != before or self._being_shown:
            before = list(self._shown)
            _, unfinished = await asyncio.wait(self._followers, timeout=patience)
            if not unfinished:
                return

    async def finish(self) -> None:
        """Pass on the rest of an ended attempt's log from the store."""
        await self._stop_following()
        for host in range(self._record.hosts):
            await self._catch_up(host)

    async def close(self) -> None:
        await self._stop_following()
        if self._saver:
            self._saver.cancel()
        await asyncio.shield(self._save_cursor())

    async def _stop_following(self) -> None:
        for follower in self._followers:
            follower.cancel()
        for ended in await asyncio.gather(*self._followers, return_exceptions=True):
            if isinstance(ended, Exception):
                log.warning("Following the log of %s failed: %r", self._record.job_id, ended)
        self._followers = []

    async def _follow(self, host: int) -> None:
        async with aclosing(self._backend.logs(self._record, host)) as stream:
            async for chunk in stream:
                for first, lines in _runs(chunk):
                    if first > self._shown[host] + 1:
                        await self._fill_gap(host, first)
                    await self._show(host, first, lines)
                await asyncio.sleep(0)

    async def _fill_gap(self, host: int, number: int) -> None:
        for _ in range(round(GAP_TIMEOUT / _GAP_RETRY)):
            with suppress(KineticError):
                await self._catch_up(host)
            if number <= self._shown[host] + 1:
                return
            await asyncio.sleep(_GAP_RETRY)

    async def _catch_up(self, host: int) -> None:
        runs = self._files.read_log(self._record.attempt, host, self._shown[host])
        while run := await in_thread(next, runs, None):
            await self._show(host, *run)

    async def _show(self, host: int, first: int, lines: list[str]) -> None:
        prefix = f"[host {host}] " if self._record.hosts > 1 else ""
        if (missing := first - self._shown[host] - 1) > 0:
            where = f"{self._files.store.uri}/{self._files.log_prefix(self._record.attempt, host)}"
            self._emit(f"{prefix}[{missing} line(s) did not arrive; see {where}]")
            self._shown[host] += missing
        unseen = [prefix + line for line in lines[self._shown[host] + 1 - first :]]
        if not unseen:
            return
        self._being_shown += 1
        try:
            async with aclosing(self._pacer.entries(unseen)) as entries:
                async for entry in entries:
                    self._emit("\n".join(entry))
                    self._shown[host] += len(entry)
        finally:
            self._being_shown -= 1

    async def _save_periodically(self) -> None:
        while True:
            await asyncio.sleep(CURSOR_INTERVAL)
            await self._save_cursor()

    async def _save_cursor(self) -> None:
        if self._cursor_key and (shown := list(self._shown)) != self._saved:
            cursor = Cursor(lines=shown).to_json()
            await self._pacer.flush()  # Or the next reader could skip lines that nobody wrote.
            with suppress(KineticError):
                await in_thread(self._files.store.write, self._cursor_key, cursor)
                self._saved = shown


def _runs(chunk: bytes) -> Iterator[tuple[int, list[str]]]:
    """Yield the runs of consecutive lines, each with its first number."""
    numbered = enumerate(filter(None, map(parse_line, chunk.split(b"\n"))))
    for _, group in itertools.groupby(numbered, lambda each: each[1][0] - each[0]):
        run = [line for _, line in group]
        yield run[0][0], [text for _, text in run]
