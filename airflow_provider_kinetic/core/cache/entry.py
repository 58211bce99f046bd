"""The cache's entry for a call: its result, and the versions of its outputs when it ended."""

from __future__ import annotations

import hashlib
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
from airflow_provider_kinetic.runtime.contract.shards import (
    Progress,
    Voucher,
    progress_key,
    voucher_key,
)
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
    # For a job with ``Shards``, whose files are too many to name: a digest of them all. It is '' in
    # a location of the user's own, where only the entry of each shard can tell what is the job's.
    listing: str | None = None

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


def listing_digest(outputs: Store) -> str:
    hasher = hashlib.sha256()
    for info in outputs.scan(""):
        hasher.update(f"{(info.key, info.version)!a}".encode())
    return hasher.hexdigest()


def vouch(files: JobFiles, stores: Stores, capabilities: Capabilities, record: JobRecord) -> None:
    """Let later jobs reuse the shards of one that has ended, in whatever way."""
    premises = read_or_none(files.store, Premises, files.premises_key)
    if premises is None or not all(map(capabilities.may_open, premises.input_stamps)):
        return
    if not first_changed(premises.input_stamps, stores):
        modules = dict(_imported_dag_files(files, premises))
        began_at = (files.record(1) or record).submitted_at
        voucher = Voucher(last_attempt=record.attempt, began_at=began_at, modules=modules)
        files.store.write(voucher_key(record.shards_key, record.job_id), voucher.to_json())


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
    elif record.shards and _has_failed_shards(files, record):
        log("Only the shards that are done are cached, so the next run tries the others again")
    else:
        ended_at, listing = _ended_at(files, record), None
        is_own = record.output_uri == files.default_output_uri
        if record.shards:
            listing = listing_digest(outputs) if is_own else ""
        elif is_own:  # The function may write there itself.
            own = (i for i in outputs.scan("") if i.created_at <= ended_at + _CLOCK_RESOLUTION)
            versions = {info.key: info.version for info in own} | versions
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
            modules=_imported_dag_files(files, premises),
            listing=listing,
        )
        files.store.write(entry_key(record.cache_key), entry.to_json())
    files.store.write(marker, b"")


def _ended_at(files: JobFiles, record: JobRecord) -> float:
    results = (files.result_key(record.attempt, host) for host in record.result_hosts)
    written = [info.created_at for info in map(files.store.describe, results) if info]
    return max(written, default=time.time())


def _has_failed_shards(files: JobFiles, record: JobRecord) -> bool:
    progress = read_or_none(files.store, Progress, progress_key(files, record.attempt))
    return progress is None or progress.failed > 0


def imported_files(files: JobFiles) -> set[str]:
    lists = (files.read(ImportedModules, key) for key in files.store.list(files.imports_prefix))
    return {name for each in lists if each for name in each.names}


def _imported_dag_files(files: JobFiles, premises: Premises) -> list[tuple[str, str]]:
    imported = imported_files(files)
    return [each for each in premises.dag_files.items() if each[0] in imported]
