"""Decides which files the tab lists for a job, and which the API server will send."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.core.monitor.log_relay import host_prefix
from airflow_provider_kinetic.core.monitor.progress import host_numbers
from airflow_provider_kinetic.core.reports import outputs
from airflow_provider_kinetic.core.reports.outputs import JobOutputs
from airflow_provider_kinetic.core.reports.report import MAX_OUTPUTS, Attempt
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.stores import is_bucket_uri
from airflow_provider_kinetic.ui.lookup import FoundJob


def listing(found: FoundJob, attempt: Attempt, has_ended: bool) -> dict[str, Any]:
    """Return the fields of a job's JSON that describe its outputs."""
    summary, uri = attempt.final_summary, found.record.output_uri
    sizes, served, has_more = summary.outputs, {}, summary.has_more_outputs
    note, commit = "", None
    with suppress(KineticError):  # The job may have access that Airflow lacks.
        if has_ended and (own := _own_outputs(found)):
            # A job that was stopped has no summary, as no worker saw it end.
            served = sizes if sizes and own.published is None else own.list(MAX_OUTPUTS + 1)
            sizes = (sizes or {}) | served if own.store.uri == uri else served
            uri, replaced = own.store.uri, own.replaced()
            served = {name: size for name, size in served.items() if name not in replaced}
            if attempt.state != "success":
                note = outputs.describe_unfinished(found.files, found.record, own)
                commit = _commit_listing(found, own)
    files = sorted((sizes or {}).items())
    return {
        "output_uri": uri,
        "outputs": None if sizes is None else files[:MAX_OUTPUTS],
        "has_more_outputs": has_more or len(files) > MAX_OUTPUTS,
        "unserved_outputs": [name for name, _ in files[:MAX_OUTPUTS] if name not in served],
        "outputs_note": note,
        "last_commit": commit,
        "has_ended": has_ended,
        "is_latest": found.is_latest,
    }


def _commit_listing(found: FoundJob, shown: JobOutputs) -> dict[str, Any] | None:
    """Return the same fields for the last commit, unless it is among the files that are shown."""
    commit = _commit(found)
    if commit is None or commit.store.uri == shown.store.uri:
        return None
    files = list(commit.list(MAX_OUTPUTS + 1).items())
    return {
        "output_uri": commit.store.uri,
        "outputs": files[:MAX_OUTPUTS],
        "has_more_outputs": len(files) > MAX_OUTPUTS,
        "outputs_note": outputs.describe_unfinished(found.files, found.record, commit),
    }


def _commit(found: FoundJob) -> JobOutputs | None:
    commit = outputs.commit_set_aside(found.files, found.record, found.task_store.stores)
    return commit if commit and _may_serve(commit, found) else None


def open_file(found: FoundJob, name: str, *, of_commit: bool) -> tuple[int, Iterator[bytes]] | None:
    """Return the size and the content of one of a job's own files, or None for any other name."""
    own = _commit(found) if of_commit else _own_outputs(found)
    if own is None or (info := own.find(name)) is None:
        return None
    # A job can leave a link to any file of the machine among its outputs.
    if not is_bucket_uri(own.store.uri) and not _is_inside(
        f"{own.store.uri}/{name}", own.store.uri
    ):
        return None
    return info.size, own.store.stream(name)


def stored_log(found: FoundJob) -> Iterator[str]:
    """Yield the log of each attempt and host in turn, one stored chunk at a time."""
    files, store = found.files, found.files.store
    for attempt in range(1, found.record.attempt + 1):
        if found.record.attempt > 1:
            yield f"--- Attempt {attempt} ---\n"
        record = files.record(attempt) or found.record
        for host in host_numbers(files, record):
            # A local job could put a link to any file of the machine among its chunks.
            if not is_bucket_uri(store.uri) and not all(
                _is_inside(f"{store.uri}/{key}", store.uri)
                for key in store.list(files.log_prefix(attempt, host))
            ):
                continue
            for _, lines in files.read_log(attempt, host, 0):
                yield "".join(f"{host_prefix(host, record)}{line}\n" for line in lines)


def _own_outputs(found: FoundJob) -> JobOutputs | None:
    """Return the job's outputs, if the API server may read them on behalf of a user.

    A job can rewrite the location in its record. So a bucket must be the store's own or the one
    that the task named, and a directory must be in the store: the API server has other files.
    In a store that is not the connection's, only the job's own folder is served.
    """
    files, record = found.files, found.record
    is_named = record.output_uri == (found.output_dir or "").rstrip("/")
    is_allowed = is_named or outputs.is_default_location(files, record)
    is_folder_of_store = not is_bucket_uri(record.output_uri) and found.task_store.is_trusted
    if not found.is_latest or not (is_allowed or is_folder_of_store):
        return None
    own = outputs.of_job(files, record, found.task_store.stores).with_shards()
    return own if _may_serve(own, found) else None


def _may_serve(own: JobOutputs, found: FoundJob) -> bool:
    return is_bucket_uri(own.store.uri) or _is_inside(own.store.uri, found.files.store.uri)


def _is_inside(path: str, folder: str) -> bool:
    return Path(path).resolve().is_relative_to(Path(folder).resolve())
