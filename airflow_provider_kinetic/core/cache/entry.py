"""The cache's entry for a call: its result, and the versions of its outputs when it ended."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from airflow_provider_kinetic.core.backends.base import Capabilities
from airflow_provider_kinetic.core.cache.inputs import first_changed
from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.protocol import (
    Activity,
    ImportedModules,
    JobRecord,
    Origin,
)
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import (
    JobFiles,
    cache_prefix,
    read_or_none,
)
from airflow_provider_kinetic.runtime.contract.values import ValueDocument
from airflow_provider_kinetic.runtime.outputs.manifests import format_names
from airflow_provider_kinetic.runtime.outputs.output_location import OutputLocation
from airflow_provider_kinetic.runtime.stores import Stores

# A store's times may be whole seconds.
_CLOCK_RESOLUTION = 1.0


@dataclass(frozen=True, kw_only=True)
class Premises(Document):
    """What a job's key takes for granted. It is stored at submission, and read at the end."""

    # The stamp of each input that the job reads from where it lies.
    input_stamps: dict[str, str]
    # A digest of each DAG file, by its path in the job. It counts only if the job needs more of
    # the file than the call's own definitions, as to load a model of one of its classes.
    dag_files: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class CacheEntry(ValueDocument):
    """What a later, identical call gets in place of a job."""

    origin: Origin
    attempt: int
    accelerator: str
    hosts: int = 1
    # Whether the origin has a pickled value too, as a script's job does.
    has_pickle: bool
    output_uri: str
    has_console: bool
    inputs: list[str]
    # The version of each of the job's own files.
    outputs: dict[str, str]
    # The metrics of the attempt that succeeded.
    activity: Activity
    # The path and digest of each DAG file that counts as a whole.
    modules: list[tuple[str, str]]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"activity": self.activity.to_dict()}


def entry_key(key: str) -> str:
    return f"{cache_prefix(key)}/entry.json"


def what_changed(versions: Mapping[str, str | None], outputs: Store, job_id: str) -> str:
    """Return a phrase about the outputs that are not as a job left them, or ''."""
    now = {info.key: info.version for info in outputs.scan("")} if versions else {}
    # A listing leaves out what lies behind a link.
    behind_links = filter(None, map(outputs.describe, versions.keys() - now.keys()))
    now |= {info.key: info.version for info in behind_links}
    if gone := versions.keys() - now.keys():
        return f"{format_names(gone)} of {job_id}'s outputs is gone"
    if changed := [name for name, version in versions.items() if now[name] != version]:
        return f"{format_names(changed)} of {job_id}'s outputs was overwritten"
    return ""


def save(
    files: JobFiles,
    stores: Stores,
    capabilities: Capabilities,
    record: JobRecord,
    value: Any,
    log: LogFn,
) -> None:
    """Enter a successful job in the cache, in place of any earlier entry. Only once counts."""
    marker = files.attempt_key(record.attempt, "cached")
    premises = read_or_none(files.store, Premises, files.premises_key)
    if record.cache_key is None or premises is None or files.store.exists(marker):
        return
    if not all(map(capabilities.may_open, [record.output_uri, *premises.input_stamps])):
        return
    # The first watcher may come long after the job, when others have written to the location.
    outputs = stores.open(record.output_uri)
    versions = OutputLocation(files, outputs, record.attempt, "watcher", log).published_versions()
    if changed := first_changed(premises.input_stamps, stores):
        log(f"The result is not cached, as {changed} has changed since the job was submitted")
    elif problem := what_changed(versions, outputs, record.job_id):
        log(f"The result is not cached, as {problem}")
    else:
        ended_at = _ended_at(files, record)
        if record.output_uri == files.default_output_uri:  # The function may write there itself.
            own = (i for i in outputs.scan("") if i.created_at <= ended_at + _CLOCK_RESOLUTION)
            versions = {info.key: info.version for info in own} | versions
        imported = _imported_files(files)
        entry = CacheEntry(
            origin=Origin(job_id=record.job_id, owner=record.owner, ended_at=ended_at),
            attempt=record.attempt,
            accelerator=record.accelerator,
            value=value,
            has_pickle=files.find_value(record.attempt, record.hosts) is not None,
            hosts=record.hosts,
            output_uri=record.output_uri,
            has_console=record.has_console,
            inputs=record.inputs,
            outputs={name: version for name, version in versions.items() if version},
            activity=replace(files.activity(record.attempt, record.hosts), stages={}, saved_at=0.0),
            modules=[each for each in premises.dag_files.items() if each[0] in imported],
        )
        files.store.write(entry_key(record.cache_key), entry.to_json())
    files.store.write(marker, b"")


def _ended_at(files: JobFiles, record: JobRecord) -> float:
    results = (files.result_key(record.attempt, host) for host in range(record.hosts))
    written = [info.created_at for info in map(files.store.describe, results) if info]
    return max(written, default=time.time())


def _imported_files(files: JobFiles) -> set[str]:
    lists = (files.read(ImportedModules, key) for key in files.store.list(files.imports_prefix))
    return {name for each in lists if each for name in each.names}
