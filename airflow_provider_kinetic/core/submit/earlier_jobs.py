"""Which earlier jobs of a task had the same output location, as after the task is cleared.

What they left there without succeeding must not pass for a later job's outputs.
"""

from __future__ import annotations

from contextlib import suppress

from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

_SAME_TASK = ("dag_id", "task_id", "map_index", "script", "function")


def register(files: JobFiles, record: JobRecord) -> list[str]:
    """Note that a job uses its location, and return the earlier ones that have not succeeded."""
    if record.output_uri == files.default_output_uri:
        return []
    found = []
    for key in files.store.list(_folder(record)):
        other = JobFiles(files.store, key.rpartition("/")[2])
        if other.job_id == record.job_id:
            continue
        if _has_succeeded(other):
            files.store.delete(key)
        else:
            found.append(other.job_id)
    files.store.write(f"{_folder(record)}/{record.job_id}", b"")
    return found


def forget(store: Store, record: JobRecord) -> None:
    store.delete(f"{_folder(record)}/{record.job_id}")
    store.remove_empty_folders(_folder(record))


def _has_succeeded(files: JobFiles) -> bool:
    with suppress(UnreadableDocument):
        if record := files.latest_record():
            outcome = files.outcome(record.attempt)
            return outcome is not None and outcome.failure is None
    return False


def _folder(record: JobRecord) -> str:
    task = [record.owner.get(name) for name in _SAME_TASK]
    return f"locations/{digest(record.output_uri, *task)[:32]}"
