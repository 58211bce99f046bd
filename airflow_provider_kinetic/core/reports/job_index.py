"""Finds a period's jobs by the store's index, which lists attempts by the day that they ended.

``JobFiles`` writes the entries. The jobs of a release that wrote none are added here.
"""

from __future__ import annotations

import re
import time
from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

from airflow_provider_kinetic.core.config.identity import JOB_ID
from airflow_provider_kinetic.runtime.contract.documents import Document, UnreadableDocument
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import (
    INDEX_PREFIX,
    JobFiles,
    index_folder,
    job_ids,
)

HOUR, DAY = 3600, 86400
CHECK_KEY = f"{INDEX_PREFIX}/checked.json"
_ENTRY = re.compile(rf"{INDEX_PREFIX}/(?:open/|[\d-]+/(\d+)\.)({JOB_ID})\.(\d+)")


class Entry(NamedTuple):
    """One attempt in the index."""

    key: str
    job_id: str
    attempt: int
    # None until the attempt is settled.
    ended_at: int | None


@dataclass(frozen=True, kw_only=True)
class Check(Document):
    """When the index was last compared with the store's jobs, and when it last lacked any."""

    checked_at: float = 0.0
    lacked_at: float = 0.0

    @property
    def is_due(self) -> bool:
        # Workers are upgraded last, and so may go on storing jobs with no entry for some days.
        is_upgrading = self.checked_at - self.lacked_at < 7 * DAY
        return is_upgrading and time.time() - self.checked_at > HOUR

    def followed_at(self, now: float, *, has_lacked: bool) -> Check:
        return Check(checked_at=now, lacked_at=now if has_lacked else self.lacked_at or now)


def since(store: Store, moment: float) -> list[Entry]:
    """Return the entries of the attempts that are open, or that ended after a time."""
    moment = max(0, moment - HOUR)  # The times are from several clocks.
    # The open ones come first, so that an attempt which ends meanwhile is in one of the lists.
    found = _entries(store, index_folder(None))
    for name in store.folders(INDEX_PREFIX) - {"open"}:
        if (folder := f"{INDEX_PREFIX}/{name}") >= index_folder(moment):
            found += [each for each in _entries(store, folder) if (each.ended_at or 0) >= moment]
    return found


def missing_jobs(store: Store) -> list[str]:
    """Return the ids of the jobs that have no entry."""
    stored = {name for name in job_ids(store) if re.fullmatch(JOB_ID, name)}
    return sorted(stored - {entry.job_id for entry in _entries(store, INDEX_PREFIX)})


def add(files: JobFiles) -> bool:
    """Give a job an entry if it has a record, and return whether it has."""
    try:
        if record := files.latest_record():
            outcome = files.outcome(record.attempt)
            files.index(record.attempt, outcome.last_moment if outcome else None)
        return record is not None
    except UnreadableDocument:
        files.index(1, None)  # It stays open, so that each reader says why the job is left out.
        return True


def unused(store: Store, kept: Set[str]) -> list[str]:
    """Return the keys of the entries that name none of these jobs."""
    # A job's first entry is written just before its record.
    opened = store.scan(index_folder(None))
    recent = {info.key for info in opened if info.created_at > time.time() - DAY}
    entries = _entries(store, INDEX_PREFIX)
    return [each.key for each in entries if each.job_id not in kept and each.key not in recent]


def _entries(store: Store, folder: str) -> list[Entry]:
    matches = filter(None, map(_ENTRY.fullmatch, store.list(folder)))
    return [Entry(m[0], m[2], int(m[3]), int(m[1]) if m[1] else None) for m in matches]
