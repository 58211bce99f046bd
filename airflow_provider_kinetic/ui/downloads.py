"""Decides which files the tab lists for a job, and which the API server will send."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from airflow_provider_kinetic.core.monitor import last_commit
from airflow_provider_kinetic.core.reports import outputs
from airflow_provider_kinetic.core.reports.commit_files import CommitFiles
from airflow_provider_kinetic.core.reports.outputs import JobOutputs
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.store import ObjectChanged, ObjectInfo
from airflow_provider_kinetic.runtime.stores import is_bucket_uri
from airflow_provider_kinetic.ui.lookup import FoundJob, is_inside

# The most files and folders that one level of a tree lists.
MAX_CHILDREN = 500


@dataclass(frozen=True)
class FileTree:
    """A job's outputs or last commit. A folder's name ends with a slash, and the root's is ''."""

    found: FoundJob
    own: JobOutputs
    # Where a person finds the files under their names, if anywhere.
    uri: str
    note: str = ""
    # What the worker saw in the output location. Those that are not the job's own are only listed.
    seen: Mapping[str, int] = field(default_factory=dict)

    def level(self, prefix: str) -> dict[str, Any]:
        """Return the JSON of the files and folders of one level whose names start with a prefix."""
        published, replaced = self.own.published, self.own.replaced()
        if published is None:
            folder, slash, _ = prefix.rpartition("/")
            listed = self.own.store.children(prefix) if not slash or self._may_read(folder) else ()
            sizes = served = dict(itertools.islice(listed, MAX_CHILDREN + 1))
        else:
            sizes = _children({**self.seen, **published}, prefix)
            served = _children(published, prefix)
        spoiled = _children(dict.fromkeys(replaced, 0), prefix)
        children = [
            {"name": name, "size": size, "is_served": name in served and name not in spoiled}
            for name, size in sorted(sizes.items())[:MAX_CHILDREN]
        ]
        is_served = bool(served) and not spoiled
        return {"children": children, "has_more": len(sizes) > MAX_CHILDREN, "is_served": is_served}

    def contents(self, folder: str) -> dict[str, int]:
        """Return the size of each file at any depth of a folder, and its empty folders."""
        own, record = self.own, self.found.record
        if (sizes := own.published) is None:
            sizes = own.store.list(folder[:-1]) if not folder or self._may_read(folder[:-1]) else {}
            if self.uri == record.output_uri and not is_bucket_uri(self.uri):
                sizes |= {f"{name}/": 0 for name in outputs.folders(self.found.files, record)}
        return {name: size for name, size in sizes.items() if name.startswith(folder)}

    def find(self, name: str) -> ObjectInfo | None:
        """Return one of the job's own files, or None for any other name."""
        info = self.own.find(name)
        return info if info and self._may_read(self.own.key_of(name)) else None

    def read(self, info: ObjectInfo) -> Iterator[bytes]:
        """Yield a file's content. If that turns out to be wrong, raise before its last block."""
        digest, size, held = hashlib.sha256(), 0, b""
        for block in self.own.store.stream(self.own.key_of(info.key)):
            if (size := size + len(block)) > info.size:
                break
            digest.update(block)
            yield held
            held = block
        if size != info.size or not self.own.is_intact(info, digest.hexdigest()):
            raise ObjectChanged(f"{self.own.store.uri}/{self.own.key_of(info.key)}")
        yield held

    def _may_read(self, key: str) -> bool:
        return outputs.is_plain(key) and is_inside(self.own.store, key)


def _children(sizes: Mapping[str, int], prefix: str) -> dict[str, int]:
    """Return what ``Store.children`` would for a store with these files."""
    children = {}
    for name, size in sizes.items():
        if name.startswith(prefix) and (name != prefix or not name.endswith("/")):
            rest, slash, _ = name.removeprefix(prefix).partition("/")
            children[f"{prefix}{rest}{slash}"] = 0 if slash else size
    return children


def outputs_of(found: FoundJob) -> FileTree | None:
    """Return the files that a try's job has left, or None if it has not ended."""
    files, record = found.files, found.record
    if (outcome := files.outcome(record.attempt)) is None:
        return None
    own, seen = None, files.final_summary(record.attempt).outputs or {}
    if found.is_latest and _may_open_location(found):
        with suppress(KineticError):  # The job may have access that Airflow lacks.
            own = outputs.of_job(files, record, found.task_store.stores).with_shards()
    if own is None and outcome.failure:
        own = outputs.set_aside(files, record, found.task_store.stores)
    if own is None or not _may_serve(own, found):
        note = "Airflow cannot read this location for you. Use: airflow kinetic jobs download"
        if not found.is_latest:
            note, seen = "A later try went on with this job, and has its outputs.", {}
        return FileTree(found, JobOutputs(files.store, {}), record.output_uri, note, seen)
    is_unfinished = outcome.failure and own.list(1)
    note = outputs.describe_unfinished(files, record, own) if is_unfinished else ""
    return FileTree(found, own, own.store.uri, note, seen)


def commit_of(found: FoundJob) -> FileTree | None:
    """Return the last commit of a job that runs or did not succeed."""
    files, record = found.files, found.record
    if (outcome := files.outcome(record.attempt)) and not outcome.failure:
        return None
    if (own := outputs.commit_set_aside(files, record, found.task_store.stores)) is not None:
        note = outputs.describe_unfinished(files, record, own)
        return FileTree(found, own, own.store.uri, note) if _may_serve(own, found) else None
    if (commit := CommitFiles.last(files, record)) is None:
        return None
    note = f"This is the job's last commit, number {commit.number}."
    return FileTree(found, commit, "", note)


def listing(found: FoundJob) -> dict[str, Any]:
    """Return the JSON of the first level of the outputs, and of the commit if it is not those."""
    own, export = outputs_of(found), last_commit.exported(found.files, found.record)
    trees = {"outputs": own, "commit": None}
    if not (own and export and own.own.store.uri == export.uri):
        with suppress(UnreadableDocument):  # A damaged commit must not hide the outputs.
            trees["commit"] = commit_of(found)
    return {
        name: tree and {"uri": tree.uri, "note": tree.note, **tree.level("")}
        for name, tree in trees.items()
    }


def _may_open_location(found: FoundJob) -> bool:
    """Return whether the API server may read the job's output location on behalf of a user.

    A job can rewrite the location in its record. So a bucket must be the store's own or the one
    that the task named, and a directory must be in the store: the API server has other files.
    In a store that is not the connection's, only the job's own folder is served.
    """
    uri = found.record.output_uri
    is_named = uri == (found.output_dir or "").rstrip("/")
    is_folder_of_store = not is_bucket_uri(uri) and found.task_store.is_trusted
    return is_named or is_folder_of_store or outputs.is_default_location(found.files, found.record)


def _may_serve(own: JobOutputs, found: FoundJob) -> bool:
    uri, store = own.store.uri, found.files.store
    return is_bucket_uri(uri) or (not is_bucket_uri(store.uri) and is_inside(store, uri))
