"""Uploads local inputs to the store, under a hash of their content.

When a folder changes, the files that did not are copied inside the store from its last upload.
Times, execute bits and links are no part of the hash, or each checkout of a repository would be a
new upload. They are in a list beside the files, which also has each file's digest.
"""

from __future__ import annotations

import json
import tempfile
import time
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.core.payload.inputs import input_scan
from airflow_provider_kinetic.core.payload.inputs.input_scan import Entry, Scan
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.protocol import Input
from airflow_provider_kinetic.runtime.contract.retry import LogFn, Unavailable
from airflow_provider_kinetic.runtime.contract.store import Meter, Store
from airflow_provider_kinetic.runtime.contract.store_layout import (
    data_manifest_key,
    data_prefix,
    read_or_none,
)
from airflow_provider_kinetic.runtime.stores import attributes
from airflow_provider_kinetic.runtime.stores import transfer as transfers
from airflow_provider_kinetic.runtime.stores.local_files import digest_of

# Older objects are renewed. Kinetic's buckets delete objects after 30 days, and a job may need
# its input again days after it starts.
RENEW_AFTER_SECONDS = 20 * 24 * 3600
_DIGEST = "kinetic-digest"


@dataclass(frozen=True, kw_only=True)
class _Manifest(Document):
    """The files of a folder's last upload."""

    digest: str
    # The name of a file with each content, by the content's digest.
    names: dict[str, str]


class _Work(NamedTuple):
    """An entry that the store lacks, or has and must renew."""

    entry: Entry
    digest: str
    is_stored: bool


def is_fresh(store: Store, key: str) -> bool:
    """Return whether an object exists and is too new for a lifecycle rule to delete it soon."""
    stored = store.describe(key)
    return stored is not None and stored.created_at > time.time() - RENEW_AFTER_SECONDS


def upload(
    path: Path,
    store: Store,
    log: LogFn,
    mark_used: Callable[[str], None] = lambda _: None,
    scans: input_scan.Scans | None = None,
    owner: str = "",
) -> Input:
    """Upload a file or folder, skipping files that the store already has.

    :param owner: The DAG or script, among whose uploads an earlier version is looked for.
    """
    name = path.name or "data"
    scan = input_scan.scan(path, {} if scans is None else scans, log)
    prefix, manifest_key = data_prefix(scan.digest), data_manifest_key(digest(owner, name)[:32])
    mark_used(prefix)
    has_several_files = len(scan.stamps) > 1
    earlier = read_or_none(store, _Manifest, manifest_key) if has_several_files else None
    names: dict[str, str] = {}
    uploaded = array("q")

    def send(work: _Work, meter: Meter) -> None:
        entry, key = work.entry, f"{prefix}/{work.entry.name}"
        if work.is_stored:
            store.copy(key, store, key, replace=True)  # This resets the object's age.
        elif key.endswith("/"):
            store.make_folder(key[:-1])
        elif not (earlier and earlier.digest != scan.digest and _copy(store, key, earlier, work)):
            store.upload(key, Path(entry.path), meter)
            uploaded.append(entry.size)
            if input_scan.file_entry(entry.name, entry.path).stamp != entry.stamp:
                store.delete(key)  # Its content may not match the hash in its key.
                raise _changed_error(entry.path)

    def entries() -> Iterator[tuple[Entry, str]]:
        for index, entry in enumerate(_verify_stamps(path, name, scan)):
            if entry.size:
                names[scan.file_digest(index)] = entry.name
            yield entry, scan.file_digest(index)

    with input_scan.read_errors():
        listed_at = _upload_list(path, name, entries(), store, prefix)
        stored = transfers.transfer(send, _to_send(entries(), store, prefix), log, total=scan.size)
    if has_several_files and (earlier is None or earlier.digest != scan.digest):
        store.write(manifest_key, _Manifest(digest=scan.digest, names=names).to_json())
    summary = f"{len(uploaded)} uploaded" if stored else "all are in the store already"
    if stored > len(uploaded):
        summary += f", {stored - len(uploaded)} copied or renewed inside the store"
    log(f"{path} has {len(scan.stamps)} file(s), {scan.size >> 20} MiB: {summary}")
    slash = "/" if path.is_dir() else ""
    uri = f"{store.uri}/{prefix}/{name}{slash}"
    listed = f"{store.uri}/{listed_at}"
    return Input(uri, len(scan.stamps), attributes_uri=listed, digest=scan.digest, size=scan.size)


def stored_digests(store: Store, list_key: str) -> dict[str, str]:
    """Return the digest of each file in an upload's list, by its name inside the input."""
    lines = map(json.loads, (store.read(list_key) or b"").splitlines())
    return {name: fields[_DIGEST] for name, fields in lines if _DIGEST in fields}


def _upload_list(
    path: Path, name: str, entries: Iterator[tuple[Entry, str]], store: Store, prefix: str
) -> str:
    """Store a line for each entry, with its name inside the input. Return the list's key."""
    real = path.resolve()
    with tempfile.NamedTemporaryFile("w") as file:
        for entry, content in entries:
            inner = entry.name.removeprefix(name).strip("/")
            found = attributes.read(real.parent, f"{real.name}/{inner}".rstrip("/"))
            fields = attributes.to_metadata(found)
            if not entry.name.endswith("/"):
                fields[_DIGEST] = content
            print(json.dumps([inner, fields]), file=file)
        file.flush()
        key = f"{prefix}/.attributes-{digest_of(Path(file.name))}.jsonl"
        if not is_fresh(store, key):
            store.upload(key, Path(file.name))
    return key


def _copy(store: Store, key: str, earlier: _Manifest, work: _Work) -> bool:
    """Copy a file from the earlier upload, and return False if that does not have it."""
    if (name := earlier.names.get(work.digest)) is None:
        return False
    try:
        return store.copy(key, store, f"{data_prefix(earlier.digest)}/{name}", replace=True)
    except Unavailable:
        raise
    except KineticError:  # A lifecycle rule or a prune has removed it.
        return False


def _verify_stamps(path: Path, name: str, scan: Scan) -> Iterator[Entry]:
    """Yield the input's entries, and raise if one has changed since it was hashed."""
    entries = input_scan.walk(str(path), name)
    for stamp in scan.stamps:
        if (entry := next(entries, None)) is None or entry.stamp != stamp:
            raise _changed_error(entry.path if entry else str(path))
        yield entry


def _to_send(
    entries: Iterator[tuple[Entry, str]], store: Store, prefix: str
) -> Iterator[tuple[_Work, int]]:
    """Yield each entry to upload or renew, with its size.

    The entries and the store's listing are both sorted, so one pass compares them.
    """
    listing, oldest = store.scan(prefix), time.time() - RENEW_AFTER_SECONDS
    stored = next(listing, None)
    for entry, content in entries:
        key = f"{prefix}/{entry.name}"
        while stored and stored.key < key:
            stored = next(listing, None)
        if stored is None or (stored.key, stored.size) != (key, entry.size):
            yield _Work(entry, content, is_stored=False), entry.size
        elif stored.created_at < oldest:
            yield _Work(entry, content, is_stored=True), entry.size


def _changed_error(path: str) -> KineticError:
    return KineticError(f"{path} changed while it was uploaded; finish writing it before the task.")
