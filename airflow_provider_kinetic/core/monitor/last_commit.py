"""Exports the last commit of a failed or stopped job, so that the user can get its files."""

from __future__ import annotations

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

    Existing outputs with the same names are never overwritten.

    :param outputs: The output location, if it is known from a source that the job cannot rewrite.
    """
    commit = commit_index.last_complete(commit_index.list_commits(files, record.hosts))
    if commit is None or files.store.exists(files.export_key(record.attempt)):
        return
    parts = commit_index.read_parts(files, commit)
    tree = links.without_links(manifests.merge_keeping_all([part.files for part in parts])[0])
    if not files_of(tree):
        return
    if outputs and _publish(OutputLocation(files, outputs, record.attempt, "watcher", log), tree):
        uri = outputs.uri
    else:
        uri = _copy_to_job_folder(files, record, tree, log)
    exported_to = CommitExport(number=parts[0].number, uri=uri)
    files.store.write(files.export_key(record.attempt), exported_to.to_json())
    log(str(exported_to))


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
        files.store.copy(f"{folder}/{name}", files.store, source_key, replace=True, meter=meter)

    transfer(copy, {name: entry.size for name, entry in files_of(tree).items()}, log)
    return f"{files.store.uri}/{folder}"
