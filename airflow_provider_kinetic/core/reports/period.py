"""Reads the attempts of the jobs that held nodes in a period, and of no others."""

from __future__ import annotations

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.reports import job_index
from airflow_provider_kinetic.core.reports.job_index import CHECK_KEY, DAY, Check, Entry
from airflow_provider_kinetic.core.reports.report import Attempt, read_attempt
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.retry import LogFn, Unavailable
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, read_or_none

# A job can store any number, and one that overflows would spoil every total.
_MAX_UNIT_HOURS = 1e12
# A job's id and its entries in the index, which change when it starts or ends an attempt.
_Listed = tuple[str, frozenset[Entry]]


async def _all_at_once(steps: Iterable[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*steps)


@dataclass
class PeriodReader:
    """Reads one store, and remembers the jobs that have ended for its next reading."""

    store: Store
    warn: LogFn
    # Awaits a step for each job, and so sets the pace.
    run_all: Callable[[Iterable[Awaitable[Any]]], Awaitable[list[Any]]] = _all_at_once
    _check: Check = field(default_factory=Check)
    # The jobs that the index lacks, if the credentials may not add them.
    _unindexed: list[str] = field(default_factory=list)
    _since: float = math.inf
    _ended: dict[_Listed, list[Attempt]] = field(default_factory=dict)

    async def read(self, since: float) -> list[list[Attempt]]:
        """Return each job's attempts, oldest first, from the one that was under way at a time."""
        await self._complete_index()
        entries: dict[str, set[Entry]] = defaultdict(set, {job: set() for job in self._unindexed})
        for entry in await in_thread(job_index.since, self.store, since):
            entries[entry.job_id].add(entry)
        jobs = {(job_id, frozenset(each)) for job_id, each in entries.items()}
        known = {job: self._ended[job] for job in jobs & self._ended.keys() if since >= self._since}
        self._ended, self._since = dict(known), since
        return [*known.values(), *await self.run_all(map(self._read_job, jobs - known.keys()))]

    async def _complete_index(self) -> None:
        store = self.store
        if self._check.is_due:
            stored = await in_thread(read_or_none, store, Check, CHECK_KEY) or Check()
            self._check = max(self._check, stored, key=lambda check: check.checked_at)
        # A look must not make a store, such as a directory that only another machine has.
        if not self._check.is_due or len(await in_thread(store.list, "jobs", 1)) == 0:
            return
        missing, now = await in_thread(job_index.missing_jobs, store), time.time()
        try:
            jobs = (JobFiles(store, job_id) for job_id in missing)
            # This write changes nothing. It fails before any job is read, if none can be added.
            await in_thread(store.write, CHECK_KEY, self._check.to_json())
            added = await self.run_all(in_thread(job_index.add, files) for files in jobs)
            check, missing = self._check.followed_at(now, has_lacked=any(added)), []
            await in_thread(store.write, CHECK_KEY, check.to_json())
        except Unavailable:
            raise
        except KineticError as error:
            check = self._check.followed_at(now, has_lacked=bool(missing))
            if missing:
                self.warn(f"Reading the {len(missing)} job(s) that the index lacks, too. {error}")
        self._check, self._unindexed = check, missing

    async def _read_job(self, job: _Listed) -> list[Attempt]:
        files = JobFiles(self.store, job[0])
        opened = [entry.attempt for entry in job[1] if entry.ended_at is None]
        attempts = await attempts_since(files, self._since, self.warn)
        # An entry is written just before its attempt's record.
        if not attempts or (last := attempts[-1]).record.attempt < max(opened, default=0):
            return attempts
        # A runner that has given no sign for a day has died, though nobody may ever settle it.
        if last.is_settled or last.held_until < time.time() - DAY:
            self._ended[job] = attempts
            with suppress(KineticError):  # Its watcher was cut short, or is of an earlier release.
                for number in opened:
                    await in_thread(files.index, number, last.held_until)
        return attempts


async def attempts_since(
    files: JobFiles, since: float, warn: LogFn, known: Iterable[Attempt] = ()
) -> list[Attempt]:
    """Return a job's attempts without their curves, or none if the job's files are damaged.

    :param known: What an earlier call returned. Its settled attempts are not read again.
    """
    settled = {each.record.attempt: each for each in known if each.is_settled}
    attempts: list[Attempt] = []
    try:
        record = await in_thread(files.latest_record)
        while record:
            attempt = settled.get(record.attempt) or await read_attempt(files, record)
            if not attempt.held_hours * (abs(record.chips) + abs(record.hosts)) < _MAX_UNIT_HOURS:
                raise UnreadableDocument("Its times or its size cannot be true.")
            attempts.insert(0, replace(attempt, activity=replace(attempt.activity, curves={})))
            # The attempts before it had ended by then.
            if record.submitted_at < since or (number := record.attempt - 1) < 1:
                break
            earlier = settled.get(number)
            record = earlier.record if earlier else await in_thread(files.record, number)
            if record and record.attempt != number:
                raise UnreadableDocument(f"The record of its attempt {number} is another's.")
    except (UnreadableDocument, OverflowError) as error:
        warn(f"Skipping {files.job_id}: {error}")
        return []
    return attempts
