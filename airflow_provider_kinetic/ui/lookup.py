"""Finds the job of one try of a task instance, in the store that the try used."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from airflow_provider_kinetic.airflow_support import connections
from airflow_provider_kinetic.airflow_support.credentials import cached_client
from airflow_provider_kinetic.airflow_support.job_pointer import Pointer
from airflow_provider_kinetic.airflow_support.server_names import team_of
from airflow_provider_kinetic.core.config.identity import JOB_ID
from airflow_provider_kinetic.core.config.prices import Prices
from airflow_provider_kinetic.core.provenance import documents
from airflow_provider_kinetic.core.reports import tries
from airflow_provider_kinetic.core.reports.tries import Try
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.stores import Stores, is_bucket_uri
from airflow_provider_kinetic.ui.database import Task, TaskKey, TaskTry

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskStore:
    """The store that a task used, opened with its connection's present credentials."""

    store: Store
    stores: Stores
    prices: Prices
    # Whether it is the connection's store. Only the XCom, which users can edit, names any other.
    is_trusted: bool

    @classmethod
    def of(cls, key: TaskKey, pointer: Pointer | None) -> TaskStore:
        pointer = pointer or Pointer(conn_id=connections.DEFAULT_ID, overrides={})
        try:
            conn = pointer.read_connection(team_of(key.dag_id))
        except ConfigurationError as error:
            problem = f"{error} The API server needs the connections that workers have."
            log.warning("The Kinetic tab of %r cannot be opened: %r", key, problem)
            raise ConfigurationError(problem) from None
        stores, uri = cached_client(conn.site).stores, pointer.store or ""
        is_usable = is_bucket_uri(uri) or uri.startswith("/")
        store = stores.open(uri if is_usable else conn.site.store)
        return cls(store, stores, conn.prices, store.uri == stores.open(conn.site.store).uri)


OpenStore = Callable[[TaskKey, Pointer | None], TaskStore]


@dataclass(frozen=True)
class FoundJob:
    """A task's job, as it stood at the end of one try."""

    task_store: TaskStore
    files: JobFiles
    record: JobRecord
    # Whether no later try has run the job again, and so replaced its outputs.
    is_latest: bool = True
    # The task's own output_dir, from a source that the job cannot rewrite.
    output_dir: str | None = None


def of_try(
    task: Task, selected: TaskTry, open_store: OpenStore = TaskStore.of
) -> tuple[FoundJob | None, str]:
    """Return a try's job if it had one, and the error that kept it from submitting one."""
    pointer, error = task.pointer, task.error
    own_error = error.error if error and error.try_id == selected.id else ""
    own_job = pointer.job_id if pointer and pointer.try_id == selected.id else None
    if own_error and not own_job:
        return None, own_error  # The connection itself may be what is wrong.
    task_store = open_store(task.key, pointer or error)
    if own_job:
        note = Try(job_id=own_job, error=own_error)
    else:
        # An earlier release kept no notes, and its tries share a job unless the task was cleared.
        shared = pointer.job_id if pointer and pointer.try_id is None else None
        note = tries.read(task_store.store, selected.id) or Try(job_id=shared)
    found = job(task_store, task.key, note.job_id or "", selected.number)
    if found and note.error and found.record.try_number < selected.number:
        return None, note.error
    # Whoever edits the XCom to name a store of their own can also write the record there.
    if found and pointer and task_store.is_trusted:
        found = replace(found, output_dir=pointer.output_dir)
    return found, note.error


def with_provenance(
    task: Task, selected: TaskTry, open_store: OpenStore = TaskStore.of
) -> JobFiles | None:
    """Return the files of a try's job. The last try's is found even after a prune."""
    if found := of_try(task, selected, open_store)[0]:
        return found.files
    pointer = task.pointer
    if not (pointer and pointer.try_id == selected.id and re.fullmatch(JOB_ID, pointer.job_id)):
        return None
    files = JobFiles(open_store(task.key, pointer).store, pointer.job_id)
    given = documents.read(files)
    return files if given and _owns(task.key, given.owner) else None


def job(
    task_store: TaskStore, key: TaskKey, job_id: str, try_number: int | None = None
) -> FoundJob | None:
    """Return a job as it stood after a try, or None if it is not this task instance's."""
    if not re.fullmatch(JOB_ID, job_id):
        return None
    files = JobFiles(task_store.store, job_id)
    record = latest = files.latest_record()
    while record and try_number and record.try_number > try_number:
        record = files.record(record.attempt - 1) if record.attempt > 1 else None
    if record is None or not _owns(key, record.owner):
        return None
    return FoundJob(task_store, files, record, is_latest=record is latest)


def _owns(key: TaskKey, owner: dict[str, str]) -> bool:
    # An edited pointer must not show the job of a DAG that this user may not see.
    return all(owner.get(name) == str(part) for name, part in key._asdict().items())


def is_inside(store: Store, path: str) -> bool:
    """Return whether a key or path stays in a store. A local job can leave a link to any file."""
    root = Path(store.uri)
    return is_bucket_uri(store.uri) or (root / path).resolve().is_relative_to(root.resolve())
