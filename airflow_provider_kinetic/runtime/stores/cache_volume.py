"""The connection's ``cache_volume``, on which pods keep what they have fetched for later jobs.

An entry is one file: its content, and then a checksum of that and of its name. A job never works
on an entry, only on a copy that was checked as it was made. Whoever fetches an entry locks its
draft, and the kernel frees that lock if the pod dies. No error of the volume leaves this module.
"""

from __future__ import annotations

import fcntl
import functools
import hashlib
import heapq
import json
import mmap
import os
import re
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.stores.local_files import filled_in_parts
from airflow_provider_kinetic.runtime.stores.scheduler import BLOCK_BYTES

# In a pod that has the volume: its size in bytes, a space, and its path.
VARIABLE = "_KINETIC_CACHE_VOLUME"
# Starts each warning.
SUBJECT = "The cache volume"

_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(\.draft)?")
_CHECKSUM_BYTES = 32
_PART_BYTES, _THREADS = 64 * 2**20, 4
# How many entries one eviction may delete, which bounds its memory.
_MOST_EVICTED = 100_000
# By default the kubelet evicts pods when less than 15% of its disk is free.
_NODE_RESERVE = 0.16
# The seconds to wait for a pod that is evicting entries.
_EVICTION_PATIENCE = 60.0

# Told how many more bytes are done. It raises if the job no longer wants them.
Progress = Callable[[int], None]


class CacheVolume:
    """One user's folder on the volume, which holds at most ``size`` bytes."""

    def __init__(self, mount: Path, size: int, log: LogFn) -> None:
        self.folder = mount / f"kinetic-{os.getuid()}"
        self.size = size
        self.log_once = functools.cache(log)
        self._opened_at = time.time()
        self._lock = threading.Lock()
        # No entry of this size fits any more, so nothing is gained by listing the folder again.
        self._too_large = size + 1

    @contextmanager
    def entry(self, key: object, patience: float, progress: Progress) -> Iterator[Entry]:
        """Yield the entry for a JSON value. After a miss, other pods wait until the block ends.

        :param patience: The seconds after which a pod that is fetching it counts as stuck.
        """
        name = hashlib.sha256(json.dumps(key).encode()).hexdigest()
        entry = Entry(self, self.folder / name, patience, progress)
        try:
            yield entry
        finally:
            entry.release()

    def reserve(self, draft: BinaryIO, size: int) -> bool:
        """Grow a draft to a size, and return False if old entries cannot make room for that."""
        if size >= self._too_large:
            return False
        # The file counts the folder's bytes, so that only an eviction has to list it.
        with self._lock, _open(self.folder / "usage") as usage:
            _lock(usage, _EVICTION_PATIENCE, lambda: None)
            counted = usage.read(20)
            used = int(counted) if counted.isdigit() else self.size
            if size > self._room(used):
                used = self._evict(size)
            if has_room := size <= self._room(used):
                draft.truncate(size)
            else:
                self._too_large = size
            os.pwrite(usage.fileno(), b"%020d" % (used + size * has_room), 0)
        return has_room

    def _room(self, used: int) -> int:
        """Return how many bytes may be added, within both the size and the disk."""
        disk, scratch = shutil.disk_usage(self.folder), Scratch.current()
        is_nodes_disk = scratch and scratch.root.stat().st_dev == self.folder.stat().st_dev
        reserve = int(disk.total * _NODE_RESERVE) if is_nodes_disk else 0
        return min(self.size - used, disk.free - reserve)

    def _evict(self, needed: int) -> int:
        """Delete the entries that were used longest ago, and return the bytes that are left."""
        used = 0

        def old_entries() -> Iterator[tuple[float, int, str]]:
            nonlocal used
            for each in os.scandir(self.folder):
                with suppress(FileNotFoundError):
                    if _ENTRY_NAME.fullmatch(each.name) and each.is_file():
                        used += (status := each.stat()).st_size
                        # Otherwise an input that does not fit would evict its own start each time.
                        if status.st_size and status.st_mtime < self._opened_at:
                            yield status.st_mtime, status.st_size, each.name

        old = heapq.nsmallest(_MOST_EVICTED, old_entries())
        lacking = needed - self._room(used)
        if 0 < lacking <= sum(size for _, size, _ in old):
            lacking += used // 20  # For the entries to come.
            for _, size, name in old:
                (self.folder / name).unlink(missing_ok=True)
                used, lacking = used - size, lacking - size
                if lacking <= 0:
                    break
        return used


@functools.cache
def own_volume(log: LogFn) -> CacheVolume | None:
    """Return this pod's volume, if it has one."""
    size, _, mount = os.environ.get(VARIABLE, "").partition(" ")
    return CacheVolume(Path(mount), int(size), log) if mount else None


class Entry:
    """One file or folder that the volume has, or that this pod is to fetch."""

    def __init__(
        self, volume: CacheVolume, path: Path, patience: float, progress: Progress
    ) -> None:
        self._volume = volume
        self._path, self._draft_path = path, path.with_suffix(".draft")
        self._patience = patience
        self._progress = progress
        # Open while this pod holds its lock.
        self._draft: BinaryIO | None = None

    def copy_to(self, target: Path) -> bool:
        """Write the entry to a file, and return False if it has to be fetched."""

        def copy(file: BinaryIO) -> None:
            target.parent.mkdir(parents=True, exist_ok=True)
            # The first makes the file, and removes it after an error.
            with filled_in_parts(target), target.open("r+b") as new:
                self._check(file, new)

        return self._read_or_claim(copy)

    def read(self, use: Callable[[BinaryIO], None]) -> bool:
        """Call ``use`` with the checked entry, and return False if it has to be fetched."""

        def check_and_use(file: BinaryIO) -> None:
            self._check(file)
            use(file)

        return self._read_or_claim(check_and_use)

    def save(self, most_bytes: int, write: Callable[[BinaryIO], object]) -> None:
        """Keep what ``write`` writes, if there is room and no other pod is doing so."""
        with self._writing():
            if not (draft := self._draft or self._claim(0)):
                return
            if not self._volume.reserve(draft, most_bytes + _CHECKSUM_BYTES):
                problem = f"{SUBJECT} has no room for all that this job fetched"
                self._volume.log_once(f"{problem}; raise its size, or free its disk.")
                return
            write(draft)
            draft.truncate()
            draft.write(self._checksum(draft, draft.tell()))
            draft.flush()
            self._draft_path.replace(self._path)

    def release(self) -> None:
        """Let the pods that wait go on."""
        draft, self._draft = self._draft, None
        if draft:
            with suppress(OSError), draft:
                if _is_at(draft, self._draft_path):
                    self._draft_path.unlink()

    def _read_or_claim(self, use: Callable[[BinaryIO], None]) -> bool:
        if self._try_to_read(use):
            return True
        with self._writing():
            self._claim(self._patience)
        if not os.path.exists(self._path):  # noqa: PTH110 - unlike Path's, it never raises
            return False
        self.release()
        return self._try_to_read(use)

    def _try_to_read(self, use: Callable[[BinaryIO], None]) -> bool:
        with suppress(OSError), self._path.open("rb") as file:
            with suppress(OSError):  # A read-only volume still serves what it has.
                os.utime(self._path)
            use(file)
            return True
        return False

    def _claim(self, patience: float) -> BinaryIO | None:
        """Lock the draft, unless its holder finishes meanwhile, with or without an entry."""
        self._volume.folder.mkdir(0o700, exist_ok=True)

        def wait() -> None:
            self._volume.log_once("Waiting for another pod that is fetching the same")
            self._progress(0)

        draft = _open(self._draft_path)
        try:
            with suppress(TimeoutError):
                _lock(draft, patience, wait)
                if _is_at(draft, self._draft_path):
                    draft.truncate()  # A pod that was killed may have left a part.
                    self._draft = draft
        finally:
            if not self._draft:
                draft.close()
        return self._draft

    def _check(self, file: BinaryIO, copy: BinaryIO | None = None) -> None:
        size = max(0, os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES)
        if copy and size:  # A full disk must show here, as in a mapping it would kill the process.
            os.posix_fallocate(copy.fileno(), 0, size)
        if self._checksum(file, size, copy) != os.pread(file.fileno(), _CHECKSUM_BYTES, size):
            self._volume.log_once(f"{SUBJECT} had a damaged file, which is fetched again.")
            if _is_at(file, self._path):  # Another pod may have replaced it already.
                self._path.unlink()
            raise OSError("The entry is damaged.")

    def _checksum(self, file: BinaryIO, size: int, copy: BinaryIO | None = None) -> bytes:
        """Return the checksum of a file's first bytes, which also fill ``copy``."""

        def of_part(start: int) -> int:
            # No hash could keep out a forger, who would write the hash too, and CRC is quickest.
            crc = 0
            for block in _blocks(file, start, min(_PART_BYTES, size - start), copy):
                crc = zlib.crc32(block, crc)
                self._progress(len(block))
            return crc

        starts = range(0, size, _PART_BYTES)
        with ThreadPoolExecutor(_THREADS) as pool:
            parts: Iterable[int] = (pool.map if len(starts) > 1 else map)(of_part, starts)
            return hashlib.sha256(f"{self._path.name} {size} {list(parts)}".encode()).digest()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._volume.log_once(
                f"{SUBJECT} cannot be written ({error.strerror or error}), so later jobs will "
                f"fetch again; see that it has room, and that the user {os.getuid()} may write it."
            )


def _blocks(
    file: BinaryIO, start: int, length: int, copy: BinaryIO | None
) -> Iterator[bytes | memoryview]:
    """Yield a part of a file in blocks, which are read straight into ``copy`` if there is one."""
    offsets = range(0, length, BLOCK_BYTES)
    if copy is None:
        for offset in offsets:
            yield os.pread(file.fileno(), min(BLOCK_BYTES, length - offset), start + offset)
        return
    # Writes to one file take turns in the kernel, but threads can fill its mappings all at once.
    with mmap.mmap(copy.fileno(), length, offset=start) as mapped, memoryview(mapped) as view:
        for offset in offsets:
            with view[offset : offset + BLOCK_BYTES] as block:
                os.preadv(file.fileno(), [block], start + offset)
                yield block


def _open(path: Path) -> BinaryIO:
    """Open a file to read and write, creating it but never emptying it."""
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b")


def _is_at(file: BinaryIO, path: Path) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


def _lock(file: BinaryIO, patience: float, while_waiting: Callable[[], None]) -> None:
    """Take a file's lock, or raise ``TimeoutError`` after some seconds."""
    began = time.monotonic()
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if (waited := time.monotonic() - began) >= patience:
            raise TimeoutError("another pod holds its lock")
        if waited > 1:
            while_waiting()
        time.sleep(min(0.1, 0.002 + waited / 4))
