"""Uploads local inputs to the store, under a hash of their content."""

# Paths are strings here: over many small files, making a Path takes longer than the work.
# ruff: noqa: PTH112, PTH116, PTH123

from __future__ import annotations

import hashlib
import os
import re
import stat
import time
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.protocol import Input
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Meter, Store
from airflow_provider_kinetic.runtime.contract.store_layout import data_prefix
from airflow_provider_kinetic.runtime.stores import transfer as transfers

# Older objects are renewed. Kinetic's buckets delete objects after 30 days, and a job may need
# its input again days after it starts.
RENEW_AFTER_SECONDS = 20 * 24 * 3600
MAX_NAME_BYTES = 800
_FORBIDDEN_CHARACTERS = re.compile(r"[\r\n\ud800-\udfff]")


class _Entry(NamedTuple):
    """A file, or an empty folder if its name ends with a slash."""

    name: str
    path: str
    size: int
    # A hash of the name, size and times, which changes whenever the content may have changed.
    stamp: int


def is_fresh(store: Store, key: str) -> bool:
    """Return whether an object exists and is too new for a lifecycle rule to delete it soon."""
    stored = store.describe(key)
    return stored is not None and stored.created_at > time.time() - RENEW_AFTER_SECONDS


def upload(
    path: Path, store: Store, log: LogFn, mark_used: Callable[[str], None] = lambda _: None
) -> Input:
    """Upload a file or folder, skipping files that the store already has.

    Both the folder and the store's listing are streamed, so neither is ever held in memory.
    """
    name = path.name or "data"
    try:
        digest, stamps, size = _hash_tree(path, name, log)
        prefix = data_prefix(digest)
        mark_used(prefix)

        def send(work: tuple[_Entry, bool], meter: Meter) -> None:
            entry, is_stored = work
            key = f"{prefix}/{entry.name}"
            if is_stored:
                store.copy(key, store, key, replace=True)  # This resets the object's age.
            elif key.endswith("/"):
                store.make_folder(key[:-1])
            else:
                store.upload(key, Path(entry.path), meter)
                if _file_entry(entry.name, entry.path).stamp != entry.stamp:
                    store.delete(key)  # Its content may not match the hash in its key.
                    raise _changed_error(entry.path)

        entries = _verify_stamps(_walk(str(path), name), stamps, path)
        sent = transfers.transfer(send, _to_send(entries, store, prefix), log, total=size)
    except OSError as error:
        raise ConfigurationError(
            f"{error.filename} cannot be read ({error.strerror}); make it readable to the worker."
        ) from None
    summary = f"{sent} uploaded or renewed" if sent else "all are in the store already"
    log(f"{path} has {len(stamps)} file(s), {size >> 20} MiB: {summary}")
    slash = "/" if path.is_dir() else ""
    return Input(f"{store.uri}/{prefix}/{name}{slash}", objects=len(stamps))


def _hash_tree(path: Path, name: str, log: LogFn) -> tuple[str, array[int], int]:
    """Return the digest of all names and contents, each entry's stamp, and the total size."""
    hasher, stamps, size = hashlib.sha256(), array("q"), 0
    report_at = time.monotonic() + transfers.PROGRESS_INTERVAL
    for entry in _walk(str(path), name):
        stamps.append(entry.stamp)
        hasher.update(f"{entry.name}\n{entry.size}\n".encode())
        for block in _blocks(entry):
            hasher.update(block)
            size += len(block)
            if time.monotonic() > report_at:
                log(f"Read {size >> 20} MiB of {path} so far, to see what has changed")
                report_at = time.monotonic() + transfers.PROGRESS_INTERVAL
    return hasher.hexdigest(), stamps, size


def _blocks(entry: _Entry) -> Iterator[bytes]:
    if entry.size:
        with open(entry.path, "rb", buffering=0) as file:
            while block := file.read(min(entry.size, 2**20)):
                yield block


def _verify_stamps(entries: Iterator[_Entry], stamps: array[int], path: Path) -> Iterator[_Entry]:
    """Yield the entries, and raise if one has changed since it was hashed."""
    for stamp in stamps:
        if (entry := next(entries, None)) is None or entry.stamp != stamp:
            raise _changed_error(entry.path if entry else str(path))
        yield entry


def _to_send(
    entries: Iterator[_Entry], store: Store, prefix: str
) -> Iterator[tuple[tuple[_Entry, bool], int]]:
    """Yield ``((entry, is_stored), size)`` for each entry to upload or renew.

    The entries and the store's listing are both sorted, so one pass compares them.
    """
    listing, oldest = store.scan(prefix), time.time() - RENEW_AFTER_SECONDS
    stored = next(listing, None)
    for entry in entries:
        key = f"{prefix}/{entry.name}"
        while stored and stored.key < key:
            stored = next(listing, None)
        if stored is None or (stored.key, stored.size) != (key, entry.size):
            yield (entry, False), entry.size
        elif stored.created_at < oldest:
            yield (entry, True), entry.size


def _walk(path: str, name: str, ancestors: tuple[str, ...] = ()) -> Iterator[_Entry]:
    """Yield entries in the order in which a bucket lists their names. Links are followed."""
    if _FORBIDDEN_CHARACTERS.search(name):
        problem = "has a line break or a byte that is no UTF-8 in its name; rename it"
        raise _input_error(path, problem)
    if len(name.encode()) > MAX_NAME_BYTES:
        raise _input_error(path, f"has a name of over {MAX_NAME_BYTES} bytes; shorten it")
    if not os.path.isdir(path):
        yield _file_entry(name, path)
        return
    if (real := os.path.realpath(path)) in ancestors:
        raise _input_error(path, "is a link to a folder that holds it; remove it")
    with os.scandir(path) as entries:
        children = sorted(f"{e.name}/" if os.path.isdir(e) else e.name for e in entries)
    if not children:
        yield _Entry(f"{name}/", path, 0, hash(name))
    for child in (child.rstrip("/") for child in children):
        yield from _walk(f"{path}/{child}", f"{name}/{child}", (*ancestors, real))


def _file_entry(name: str, path: str) -> _Entry:
    try:
        status = os.stat(path)
    except OSError:
        if Path(path).is_symlink():
            raise _input_error(path, "is a link to nothing; correct or remove it") from None
        raise
    if not stat.S_ISREG(status.st_mode):
        raise _input_error(path, "is neither a file nor a folder; move it away")
    stamp = hash((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return _Entry(name, path, status.st_size, stamp)


def _input_error(path: str, problem: str) -> ConfigurationError:
    return ConfigurationError(f"The input {path[:1000]!r} {problem}.")


def _changed_error(path: str) -> KineticError:
    return KineticError(f"{path} changed while it was uploaded; finish writing it before the task.")
