"""Copies a job's log, and that of its image's build, to the watcher's: each line once, in order."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.backends.base import Backend
from airflow_provider_kinetic.core.images.builds import Builder, BuildProgress
from airflow_provider_kinetic.core.rate_limit import UNPACED, LogPacer, RateLimiter
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import Cursor, JobRecord
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.shards import worker_numbers
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, read_cursor
from airflow_provider_kinetic.runtime.process.log import SAVE_INTERVAL, SETUP_PREFIX, parse_line

log = logging.getLogger(__name__)

# Seconds between saves of the cursor, which counts the lines already shown for each host.
CURSOR_INTERVAL = 3.0
# The saves per second of all relays together. Each is a request, whose CPU time the event loop
# waits for. A late save only makes the next watcher repeat more lines if this one is killed.
_save_limiter = RateLimiter(10, burst=10)
# Seconds to wait for dropped lines to appear in the store: long enough for the runner to save them.
GAP_TIMEOUT = 3 * SAVE_INTERVAL
_GAP_POLL_SECONDS = 1.0
BUILD_POLL_SECONDS = 1.0
# No worker has a higher number, whatever a pod may have written to the store.
_MOST_HOSTS = 300_000


def host_prefix(host: int, record: JobRecord) -> str:
    if record.shards:
        return f"[worker {host}] " if host or record.hosts > 1 else ""
    return f"[host {host}] " if record.hosts > 1 else ""


class LogRelay:
    """Streams the log of every host of one attempt to ``emit``.

    The backend's stream may repeat or drop lines. Lines are numbered, so repeats are skipped and
    gaps are filled from the store. If ``reader`` is given, a cursor is saved in the store under
    that name, and a later relay with the same name can resume from it.
    """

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
        # For each host, the number of the last line emitted.
        self._shown = [0] * record.hosts
        self._saved = list(self._shown)
        self._writes_in_progress = 0
        self._followers: dict[int, asyncio.Task[None]] = {}
        self._saver: asyncio.Task[None] | None = None

    async def load_cursor(self) -> None:
        """Resume after the lines that an earlier relay with the same ``reader`` has shown."""
        if self._cursor_key:
            store, hosts = self._files.store, self._record.hosts
            self._shown = await in_thread(read_cursor, store, self._cursor_key, hosts, self._emit)
            self._saved = list(self._shown)

    def skip(self, lines: list[int]) -> None:
        """Leave out each host's first lines."""
        self._shown = list(lines)

    def follow(self, more: Iterable[int] = ()) -> None:
        """Start streaming in the background, unless already started.

        :param more: Workers that may have replaced the first hosts.
        """
        for host in self._with_hosts(more):
            if host not in self._followers:
                self._followers[host] = asyncio.create_task(self._follow(host))
        self._saver = self._saver or asyncio.create_task(self._save_periodically())

    async def drain(self, idle_seconds: float) -> None:
        """Wait until an ended attempt's streams close, or bring no lines for ``idle_seconds``."""
        self.follow()
        before = None
        while self._shown != before or self._writes_in_progress:
            before = list(self._shown)
            _, unfinished = await asyncio.wait(self._followers.values(), timeout=idle_seconds)
            if not unfinished:
                return

    async def finish(self) -> None:
        """Stop streaming, and emit the rest of an ended attempt's log from the store."""
        await self._stop_following()
        more = []
        if self._record.shards:
            more = await in_thread(worker_numbers, self._files, self._record.attempt)
        for host in self._with_hosts(more):
            await self._catch_up(host)

    async def close(self) -> None:
        """Stop the background tasks and save the cursor."""
        await self._stop_following()
        if self._saver:
            self._saver.cancel()
        await asyncio.shield(self._save_cursor())

    def _with_hosts(self, more: Iterable[int]) -> list[int]:
        """Return the attempt's hosts and these, with a count of lines for each."""
        hosts = sorted({*range(self._record.hosts), *(n for n in more if n < _MOST_HOSTS)})
        self._shown += [0] * (hosts[-1] + 1 - len(self._shown))
        return hosts

    async def _stop_following(self) -> None:
        for follower in self._followers.values():
            follower.cancel()
        for result in await asyncio.gather(*self._followers.values(), return_exceptions=True):
            if isinstance(result, Exception):
                log.warning("Following the log of %s failed: %r", self._record.job_id, result)
        self._followers = {}

    async def _follow(self, host: int) -> None:
        async with aclosing(self._backend.logs(self._record, host)) as stream:
            async for chunk in stream:
                for first, lines in _consecutive_runs(chunk):
                    if first > self._shown[host] + 1:
                        await self._fill_gap(host, first)
                    await self._show(host, first, lines)
                await asyncio.sleep(0)

    async def _fill_gap(self, host: int, number: int) -> None:
        """Emit the lines before line ``number`` from the store, waiting up to ``GAP_TIMEOUT``."""
        for _ in range(round(GAP_TIMEOUT / _GAP_POLL_SECONDS)):
            with suppress(KineticError):
                await self._catch_up(host)
            if number <= self._shown[host] + 1:
                return
            await asyncio.sleep(_GAP_POLL_SECONDS)

    async def _catch_up(self, host: int) -> None:
        """Emit the host's lines that are in the store and have not been shown."""
        runs = self._files.read_log(self._record.attempt, host, self._shown[host])
        while run := await in_thread(next, runs, None):
            await self._show(host, *run)

    async def _show(self, host: int, first: int, lines: list[str]) -> None:
        """Emit those of ``lines`` not yet shown. ``first`` is the number of the first line."""
        prefix = host_prefix(host, self._record)
        if (missing := first - self._shown[host] - 1) > 0:
            where = f"{self._files.store.uri}/{self._files.log_prefix(self._record.attempt, host)}"
            self._emit(f"{prefix}[{missing} line(s) did not arrive; see {where}]")
            self._shown[host] += missing
        new_lines = [prefix + line for line in lines[self._shown[host] + 1 - first :]]
        if not new_lines:
            return
        self._writes_in_progress += 1
        try:
            async with aclosing(self._pacer.entries(new_lines)) as entries:
                async for entry in entries:
                    self._emit("\n".join(entry))
                    self._shown[host] += len(entry)
        finally:
            self._writes_in_progress -= 1

    async def _save_periodically(self) -> None:
        while True:
            await asyncio.sleep(CURSOR_INTERVAL)
            if self._cursor_key and self._shown != self._saved:
                await _save_limiter.take()
                await self._save_cursor()

    async def _save_cursor(self) -> None:
        if self._cursor_key and (shown := list(self._shown)) != self._saved:
            cursor = Cursor(lines=shown).to_json()
            await self._pacer.flush()  # Flush first, or the cursor could cover unwritten lines.
            with suppress(KineticError):
                await in_thread(self._files.store.write, self._cursor_key, cursor)
                self._saved = shown


async def follow_build(
    builder: Builder,
    build: str,
    store: Store,
    cursor_key: str,
    log: LogFn,
    pacer: LogPacer = UNPACED,
) -> BuildProgress:
    """Poll a build until it ends, log its new lines, and return its final state.

    The number of lines logged is saved under ``cursor_key``, so the next watcher resumes there.
    """
    shown = (await in_thread(read_cursor, store, cursor_key, 1, log))[0]
    while True:
        progress = await builder.progress(build)
        if new_lines := progress.log[shown:]:
            async for entry in pacer.entries([SETUP_PREFIX + line for line in new_lines]):
                log("\n".join(entry))
            await pacer.flush()
            shown += len(new_lines)
            await in_thread(store.write, cursor_key, Cursor(lines=[shown]).to_json())
        if progress.is_over:
            return progress
        await asyncio.sleep(BUILD_POLL_SECONDS)


def _consecutive_runs(chunk: bytes) -> list[tuple[int, list[str]]]:
    """Split a chunk into runs of consecutive lines, each as (first line's number, texts)."""
    runs: list[tuple[int, list[str]]] = []
    next_number = None
    for number, text in filter(None, map(parse_line, chunk.split(b"\n"))):
        if number != next_number:
            runs.append((number, []))
        runs[-1][1].append(text)
        next_number = number + 1
    return runs
