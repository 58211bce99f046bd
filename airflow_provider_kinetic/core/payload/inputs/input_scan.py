"""Walks a local input, and hashes its files."""

# Paths are strings here: over many small files, making a Path takes longer than the work.
# ruff: noqa: PTH112, PTH116, PTH123

from __future__ import annotations

import hashlib
import os
import re
import stat
import time
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.stores import transfer as transfers

MAX_NAME_BYTES = 800
CHUNK_BYTES = 64 * 2**20
_BLOCK_BYTES = 2**20
_FORBIDDEN_CHARACTERS = re.compile(r"[\r\n\ud800-\udfff]")


class Entry(NamedTuple):
    """A file, or an empty folder if its name ends with a slash."""

    name: str
    path: str
    size: int
    # A hash of the name, size and times, which changes whenever the content may have changed.
    stamp: int


class Scan(NamedTuple):
    """What an input held when it was read."""

    # Of all names and contents.
    digest: str
    size: int
    # Each entry's stamp, and the 32-byte hash of its content, in the order of ``walk``.
    stamps: array[int]
    file_digests: bytearray

    def file_digest(self, index: int) -> str:
        return self.file_digests[32 * index : 32 * (index + 1)].hex()


# By path, the inputs that one submission has read.
Scans = dict[Path, Scan]


def scan(path: Path, known: Scans, log: LogFn) -> Scan:
    """Hash a file or folder, unless ``known`` has it."""
    if path not in known:
        with read_errors():
            known[path] = _hash_tree(path, log)
    return known[path]


@contextmanager
def read_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigurationError(
            f"{error.filename} cannot be read ({error.strerror}); make it readable to the worker."
        ) from None


def _hash_tree(path: Path, log: LogFn) -> Scan:
    tree, stamps, file_digests, size = hashlib.sha256(), array("q"), bytearray(), 0
    report_at = time.monotonic() + transfers.PROGRESS_INTERVAL
    with ThreadPoolExecutor(transfers.PARALLEL_TRANSFERS) as pool:
        for entry in walk(str(path), path.name or "data"):
            content = hashlib.sha256()
            for chunk_digest, chunk_size in _hash_chunks(entry, pool):
                content.update(chunk_digest)
                size += chunk_size
                if time.monotonic() > report_at:
                    log(f"Read {size >> 20} MiB of {path} so far, to see what has changed")
                    report_at = time.monotonic() + transfers.PROGRESS_INTERVAL
            stamps.append(entry.stamp)
            file_digests += content.digest()
            tree.update(f"{entry.name}\n".encode() + content.digest())
    return Scan(tree.hexdigest(), size, stamps, file_digests)


def _hash_chunks(entry: Entry, pool: ThreadPoolExecutor) -> Iterator[tuple[bytes, int]]:
    """Return the digest and size of each chunk of a file. A large file uses several cores."""

    def hash_chunk(offset: int) -> tuple[bytes, int]:
        chunk, size = hashlib.sha256(), min(CHUNK_BYTES, entry.size - offset)
        with open(entry.path, "rb") as file:
            file.seek(offset)
            for done in range(0, size, _BLOCK_BYTES):
                chunk.update(file.read(min(_BLOCK_BYTES, size - done)))
        return chunk.digest(), size

    offsets = range(0, entry.size, CHUNK_BYTES)
    if len(offsets) > 1:
        return pool.map(hash_chunk, offsets)
    return map(hash_chunk, offsets)


def walk(path: str, name: str, ancestors: tuple[str, ...] = ()) -> Iterator[Entry]:
    """Yield entries in the order in which a bucket lists their names. Links are followed."""
    if _FORBIDDEN_CHARACTERS.search(name):
        problem = "has a line break or a byte that is no UTF-8 in its name; rename it"
        raise _input_error(path, problem)
    if len(name.encode()) > MAX_NAME_BYTES:
        raise _input_error(path, f"has a name of over {MAX_NAME_BYTES} bytes; shorten it")
    if not os.path.isdir(path):
        yield file_entry(name, path)
        return
    if (real := os.path.realpath(path)) in ancestors:
        raise _input_error(path, "is a link to a folder that holds it; remove it")
    with os.scandir(path) as entries:
        children = sorted(f"{e.name}/" if os.path.isdir(e) else e.name for e in entries)
    if not children:
        yield Entry(f"{name}/", path, 0, hash(name))
    for child in (child.rstrip("/") for child in children):
        yield from walk(f"{path}/{child}", f"{name}/{child}", (*ancestors, real))


def file_entry(name: str, path: str) -> Entry:
    try:
        status = os.stat(path)
    except OSError:
        if Path(path).is_symlink():
            raise _input_error(path, "is a link to nothing; correct or remove it") from None
        raise
    if not stat.S_ISREG(status.st_mode):
        raise _input_error(path, "is neither a file nor a folder; move it away")
    stamp = hash((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return Entry(name, path, status.st_size, stamp)


def _input_error(path: str, problem: str) -> ConfigurationError:
    return ConfigurationError(f"The input {path[:1000]!r} {problem}.")
