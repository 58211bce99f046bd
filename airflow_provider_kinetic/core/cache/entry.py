"""The cache's entry for a call: its result, and the versions of its outputs when it ended."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Any

from airflow_provider_kinetic.runtime.contract.protocol import (
    Activity,
    ImportedModules,
    JobRecord,
    Origin,
)
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, cache_prefix
from airflow_provider_kinetic.runtime.contract.values import ValueDocument
from airflow_provider_kinetic.runtime.outputs.manifests import format_names
from airflow_provider_kinetic.runtime.outputs.output_location import OutputLocation

# A store's times may be whole seconds.
_CLOCK_RESOLUTION = 1.0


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
    # Each output file's version.
    outputs: dict[str, str]
    # The metrics of the attempt that succeeded.
    activity: Activity
    # The path and digest of each module that an attempt imported. The key misses those that the
    # code does not name, such as the module of an unpickled model's class.
    modules: list[tuple[str, str]]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"activity": self.activity.to_dict()}

    def what_changed(self, outputs: Store) -> str:
        """Return a phrase about the outputs that are not as the job left them, or ''."""
        now = {info.key: info.version for info in outputs.scan("")} if self.outputs else {}
        if gone := self.outputs.keys() - now.keys():
            return f"{format_names(gone)} of {self.origin.job_id}'s outputs is gone"
        if changed := [name for name, version in self.outputs.items() if now[name] != version]:
            return f"{format_names(changed)} of {self.origin.job_id}'s outputs was overwritten"
        return ""


def entry_key(key: str) -> str:
    return f"{cache_prefix(key)}/entry.json"


def save(files: JobFiles, record: JobRecord, value: Any, outputs: Store, log: LogFn) -> None:
    """Enter a successful job in the cache, in place of any earlier entry. Only once counts."""
    marker = files.attempt_key(record.attempt, "cached")
    if record.cache_key is None or files.store.exists(marker):
        return
    # The first watcher may come long after the job, when others have written to the location.
    results = (files.result_key(record.attempt, host) for host in range(record.hosts))
    written = [info.created_at for info in map(files.store.describe, results) if info]
    ended_at = max(written, default=time.time())
    listed = outputs.scan("")
    versions = {i.key: i.version for i in listed if i.created_at <= ended_at + _CLOCK_RESOLUTION}
    location = OutputLocation(files, outputs, record.attempt, "watcher", log)
    if changed := location.published_names() - versions.keys():
        log(f"The result is not cached, as {format_names(changed)} changed after the job ended")
    else:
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
            outputs=versions,
            activity=replace(files.activity(record.attempt, record.hosts), stages={}, saved_at=0.0),
            modules=_imported_modules(files),
        )
        files.store.write(entry_key(record.cache_key), entry.to_json())
    files.store.write(marker, b"")


def _imported_modules(files: JobFiles) -> list[tuple[str, str]]:
    lists = (files.read(ImportedModules, key) for key in files.store.list(files.imports_prefix))
    return sorted({module for each in lists if each for module in each.digests.items()})
