"""Exports the last commit of a failed or stopped job, so that the user can get its files."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import CommitExport, JobRecord
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, LogFn
from airflow_provider_kinetic.runtime.contract.store import Meter, Store
from airflow_provider_kinetic.runtime.contract.store_layout import (
    JobFiles,
    last_number,
    read_or_none,
)
from airflow_provider_kinetic.runtime.outputs import manifests
from airflow_provider_kinetic.runtime.outputs.manifests import Tree, files_of
from airflow_provider_kinetic.runtime.outputs.output_location import (
    OutputLocation,
    copy_to_job_folder,
)
from airflow_provider_kinetic.runtime.stores.transfer import stored_digest, transfer

# Seconds of silence after which a process that was copying counts as dead.
TURN_TIMEOUT = 20.0


def exported(files: JobFiles, record: JobRecord) -> CommitExport | None:
    """Return where an attempt's last commit was exported, or None if it was not."""
    return files.read(CommitExport, files.export_key(record.attempt))


def read(files: JobFiles, commit: manifests.Commit) -> tuple[int, Tree]:
    """Return a commit's number, and its files as a person gets them."""
    parts = manifests.read_parts(files, commit)
    merged, _ = manifests.merge_keeping_all([part.files for part in parts])
    return parts[0].number, manifests.without_links(merged)


def export(files: JobFiles, record: JobRecord, outputs: Store | None, log: LogFn) -> None:
    """Copy the last commit to the output location, or else to the job's own folder.

    Existing outputs with the same names are never overwritten, and a damaged commit is kept apart.

    :param outputs: The output location, if it is known from a source that the job cannot rewrite.
    """

    def is_done() -> bool:
        # Of several who stop a job, only the one who removed it may know its output location.
        earlier = read_or_none(files.store, CommitExport, files.export_key(record.attempt))
        return earlier is not None and (outputs is None or not earlier.is_provisional)

    commit = manifests.last_complete(manifests.list_commits(files, record.hosts))
    if commit is None or is_done():
        return
    number, tree = read(files, commit)
    if not files_of(tree):
        return
    # The task's own watcher and every triggerer's sweeper come here at about the same time.
    with _one_at_a_time(files.store, files.attempt_key(record.attempt, "copiers")):
        if not is_done():
            _copy(files, record, number, tree, outputs, log)


def _copy(
    files: JobFiles, record: JobRecord, number: int, tree: Tree, outputs: Store | None, log: LogFn
) -> None:
    key, is_provisional = files.export_key(record.attempt), outputs is None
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
        number=number, uri=uri, damaged=sorted(damaged), is_provisional=is_provisional
    )
    if not is_provisional:
        files.store.write(key, exported_to.to_json())
    elif not files.store.create(key, exported_to.to_json()):
        return
    log(str(exported_to))


@contextmanager
def _one_at_a_time(store: Store, folder: str) -> Iterator[None]:
    """Wait for a turn, and hold it. Turns are numbered files, which their holder keeps changing."""
    while True:
        number = last_number(store, folder)
        key = f"{folder}/{number + 1}"
        if number:
            _wait_for_end_of_turn(store, f"{folder}/{number}")
        if store.create(key, b"0"):
            break
    has_ended = threading.Event()

    def renew() -> None:
        while not has_ended.wait(TURN_TIMEOUT / 5):
            with suppress(KineticError):
                store.write(key, str(time.time()).encode())

    renewer = threading.Thread(target=renew, name="kinetic-turn", daemon=True)
    renewer.start()
    try:
        yield
    finally:
        has_ended.set()
        renewer.join()
        with suppress(KineticError):
            store.write(key, b"")


def _wait_for_end_of_turn(store: Store, key: str) -> None:
    """Wait until a turn's file is empty, or has stopped changing. This compares no two clocks."""
    seen, seen_at = None, time.monotonic()
    while content := store.read(key):
        if content != seen:
            seen, seen_at = content, time.monotonic()
        elif time.monotonic() > seen_at + TURN_TIMEOUT:
            return
        time.sleep(TURN_TIMEOUT / 20)


def _damaged_files(files: JobFiles, tree: Tree, log: LogFn) -> set[str]:
    """Return the names of the files whose stored content is not what was committed."""
    sizes = files.store.list(f"{files.commits_prefix}/files")
    committed = {f"{files.prefix}/{entry.key}": entry for entry in files_of(tree).values()}
    digests = {}

    def digest(key: str, meter: Meter) -> None:
        digests[committed[key].key] = stored_digest(files.store, key, meter)

    transfer(digest, {key: sizes[key] for key in committed.keys() & sizes.keys()}, log)
    return {name for name, e in files_of(tree).items() if digests.get(e.key) != e.digest}


def _publish(location: OutputLocation, tree: Tree) -> bool:
    """Try to put the files in the output location, and return whether they are all there."""
    with suppress(AccessDenied):  # The job may have access that Airflow lacks.
        if location.claim("watcher"):
            return not location.publish_if_free(tree)
        return location.has(tree)
    return False
