"""Exports the last commit of a failed or stopped job, so that the user can get its files."""

from __future__ import annotations

import hashlib
from contextlib import suppress

from airflow_provider_kinetic.runtime.contract.protocol import CommitExport, JobRecord
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, LogFn
from airflow_provider_kinetic.runtime.contract.store import Meter, Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, read_or_none
from airflow_provider_kinetic.runtime.outputs import manifests
from airflow_provider_kinetic.runtime.outputs.manifests import Tree, files_of
from airflow_provider_kinetic.runtime.outputs.output_location import (
    OutputLocation,
    copy_to_job_folder,
)
from airflow_provider_kinetic.runtime.stores.transfer import transfer


def exported(files: JobFiles, record: JobRecord) -> CommitExport | None:
    """Return where an attempt's last commit was exported, or None if it was not."""
    return files.read(CommitExport, files.export_key(record.attempt))


def export(files: JobFiles, record: JobRecord, outputs: Store | None, log: LogFn) -> None:
    """Copy the last commit to the output location, or else to the job's own folder.

    Existing outputs with the same names are never overwritten, and a damaged commit is kept apart.

    :param outputs: The output location, if it is known from a source that the job cannot rewrite.
    """
    commit = manifests.last_complete(manifests.list_commits(files, record.hosts))
    key = files.export_key(record.attempt)
    # Of several who stop a job, only the one who removed it may know its output location.
    is_provisional = outputs is None
    earlier = read_or_none(files.store, CommitExport, key)
    if commit is None or (earlier and (is_provisional or not earlier.is_provisional)):
        return
    parts = manifests.read_parts(files, commit)
    tree = manifests.without_links(manifests.merge_keeping_all([part.files for part in parts])[0])
    if not files_of(tree):
        return
    damaged = _damaged_files(files, tree, log)
    location = outputs and OutputLocation(files, outputs, record.attempt, "watcher", log)
    if location and not damaged and _publish(location, tree):
        uri = location.store.uri
    else:
        intact = {name: entry for name, entry in tree.items() if name not in damaged}
        folder = files.commit_copy_prefix(record.attempt)
        copy_to_job_folder(files, folder, intact, log)
        uri = f"{files.store.uri}/{folder}"
    exported_to = CommitExport(
        number=parts[0].number, uri=uri, damaged=sorted(damaged), is_provisional=is_provisional
    )
    if not is_provisional:
        files.store.write(key, exported_to.to_json())
    elif not files.store.create(key, exported_to.to_json()):
        return
    log(str(exported_to))


def _damaged_files(files: JobFiles, tree: Tree, log: LogFn) -> set[str]:
    """Return the names of the files whose stored content is not what was committed."""
    sizes = files.store.list(f"{files.commits_prefix}/files")
    committed = {f"{files.prefix}/{entry.key}": entry for entry in files_of(tree).values()}
    digests = {}

    def read(key: str, meter: Meter) -> None:
        hasher = hashlib.sha256()
        for block in files.store.stream(key):
            hasher.update(block)
            meter.moved += len(block)
        digests[committed[key].key] = hasher.hexdigest()

    transfer(read, {key: sizes[key] for key in committed.keys() & sizes.keys()}, log)
    return {name for name, e in files_of(tree).items() if digests.get(e.key) != e.digest}


def _publish(location: OutputLocation, tree: Tree) -> bool:
    """Try to put the files in the output location, and return whether they are all there."""
    with suppress(AccessDenied):  # The job may have access that Airflow lacks.
        if location.claim("watcher"):
            return not location.publish_if_free(tree)
        return location.has(tree)
    return False
