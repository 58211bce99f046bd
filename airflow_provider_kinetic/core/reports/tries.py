"""The stored note of which job each try of a task had. Airflow keeps only the last try's XComs."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass

from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import (
    TRIES_PREFIX,
    read_or_none,
    try_key,
)


@dataclass(frozen=True, kw_only=True)
class Try(Document):
    """A try's job, or the masked error that kept it from submitting one."""

    job_id: str | None = None
    error: str = ""


def write(store: Store, try_id: str, note: Try) -> None:
    store.write(try_key(try_id), note.to_json())


def read(store: Store, try_id: str) -> Try | None:
    return read_or_none(store, Try, try_key(try_id))


def unused(store: Store, older_than: float, job_ids: Set[str]) -> list[str]:
    """Return the keys of the old notes that name none of these jobs."""
    old = (info.key for info in store.scan(TRIES_PREFIX) if info.created_at < older_than)
    return [key for key in old if (read_or_none(store, Try, key) or Try()).job_id not in job_ids]
