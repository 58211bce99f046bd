"""Tracks which jobs of a task used the same output location, as happens after a clear.

Files that an unsuccessful earlier job left there must not be mistaken for a later job's outputs.
"""

from __future__ import annotations

from contextlib import suppress

from airflow_provider_kinetic.core.config.identity import digest, task_fields
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles


def register(files: JobFiles, record: JobRecord) -> list[str]:
    """Record that a job uses its output location, and return earlier unsuccessful jobs' ids."""
    if record.output_uri == files.default_output_uri:
        return []
    unsuccessful = []
    for key in files.store.list(_folder(record)):
        other = JobFiles(files.store, key.rpartition("/")[2])
        if other.job_id == record.job_id:
            continue
        if _has_succeeded(other):
            files.store.delete(key)
        else:
            unsuccessful.append(other.job_id)
    files.store.write(f"{_folder(record)}/{record.job_id}", b"")
    return unsuccessful


def forget(store: Store, record: JobRecord) -> None:
    """Delete the marker that ``register`` wrote for a job."""
    store.delete(f"{_folder(record)}/{record.job_id}")
    store.remove_empty_folders(_folder(record))


def _has_succeeded(files: JobFiles) -> bool:
    with suppress(UnreadableDocument):
        if record := files.latest_record():
            outcome = files.outcome(record.attempt)
            return outcome is not None and outcome.failure is None
    return False


def _folder(record: JobRecord) -> str:
    """Return the store folder with one marker for each job of this task and output location."""
    return f"locations/{digest(record.output_uri, *task_fields(record.owner))[:32]}"
