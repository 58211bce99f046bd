"""Exports the last commit of a failed or stopped job, so that the user can get its files."""

from __future__ import annotations

import hashlib
from contextlib import suppress

from airflow_provider_kinetic.runtime.contract.protocol import CommitExport, JobRecord
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, LogFn
from airflow_provider_kinetic.runtime.contract.store import Meter, Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.outputs import commit_index, links, manifests
from airflow_provider_kinetic.runtime.outputs.manifests import Tree, files_of
from airflow_provider_kinetic.runtime.outputs.output_location import OutputLocation
from airflow_provider_kinetic.runtime.stores.transfer import transfer


def exported(files: JobFiles, record: JobRecord) -> CommitExport | None:
    """Return where an attempt's last commit was exported, or None if it was not."""
    return files.read(CommitExport, files.export_key(record.attempt))


def export(files: JobFiles, record: JobRecord, outputs: Store | None, log: LogFn) -> None:
    """Copy the last commit to the output location, or else to the job's own folder.

    Existing outputs with the same names are never overwritten, and a damaged commit is kept apart.

    :param outputs: The output location, if it is known from a source that the job cannot rewrite.
    """
    commit = commit_index.last_complete(commit_index.list_commits(files, record.hosts))
    if commit is None or files.store.exists(files.export_key(record.attempt)):
        return
    parts = commit_index.read_parts(files, commit)
    tree = links.without_links(manifests.merge_keeping_all([part.files for part in parts])[0])
    if not files_of(tree):
        return
    damaged = _damaged_files(files, tree, log)
    location = outputs and OutputLocation(files, outputs, record.attempt, "watcher", log)
    if location and not damaged and _publish(location, tree):
        uri = location.store.uri
    else:
        intact = {name: entry for name, entry in tree.items() if name not in damaged}
        uri = _copy_to_job_folder(files, record, intact, log)
    exported_to = CommitExport(number=parts[0].number, uri=uri, damaged=sorted(damaged))
    files.store.write(files.export_key(record.attempt), exported_to.to_json())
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


def _copy_to_job_folder(files: JobFiles, record: JobRecord, tree: Tree, log: LogFn) -> str:
    """Copy the files to a folder of the job in the store, and return its URI."""
    folder = files.commit_copy_prefix(record.attempt)

    def copy(name: str, meter: Meter) -> None:
        source_key = f"{files.prefix}/{tree[name].key}"
        files.store.copy(
            f"{folder}/{name}",
            files.store,
            source_key,
            replace=True,
            meter=meter,
            attributes=links.attributes_of(tree, name),
        )

    transfer(copy, {name: entry.size for name, entry in files_of(tree).items()}, log)
    return f"{files.store.uri}/{folder}"
