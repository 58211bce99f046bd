"""Other hosts' shards after a restart, which are downloaded when a process first opens them.

Until then each is a sparse file with the right size, mode and time, under a lease. So it can be
listed, renamed, linked and deleted as it is, and no reader sees it before it is whole.
"""

from __future__ import annotations

import functools
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.outputs.leases import Lease, Leases
from airflow_provider_kinetic.runtime.outputs.manifests import Entry
from airflow_provider_kinetic.runtime.stores.transfer import PARALLEL_TRANSFERS

_BLOCK_BYTES = 2**20


class Placeholders:
    """The files of a host that are not downloaded yet.

    :param drafts: A folder in which to download.
    :param stop_job: Ends the job's processes. An ``open`` that waits cannot be made to fail.
    """

    def __init__(self, leases: Leases, drafts: Path, stop_job: Callable[[], object]) -> None:
        self._leases = leases
        self._drafts = drafts
        self._stop_job = stop_job
        self._lock = threading.Lock()
        self._turns = threading.Semaphore(PARALLEL_TRANSFERS)
        self._entries: dict[Lease, tuple[int, Entry]] = {}
        self._awaited: set[Lease] = set()
        self._filled_at = 0.0
        self._error: Exception | None = None

    @property
    def last_active_at(self) -> float:
        """When a download was last under way, on the monotonic clock."""
        return time.monotonic() if self._awaited else self._filled_at

    def add(self, path: Path, entry: Entry, download: Callable[[Path], None]) -> bool:
        """Put a placeholder at a path. Return False if the file must be downloaded now instead."""
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        with path.open("wb") as file:
            file.truncate(entry.size)
        with self._lock:
            fill = functools.partial(self._fill, download)
            if lease := self._leases.hold(path, fill, readers_too=True):
                self._entries[lease] = path.stat().st_ino, entry
        return lease is not None

    def by_inode(self) -> dict[int, Entry]:
        """Return what each placeholder stands for. The job may have given it other names."""
        with self._lock:
            for lease in list(self._entries):
                is_deleted = os.fstat(lease.descriptor).st_nlink == 0
                if is_deleted and not lease.is_awaited and lease not in self._awaited:
                    self._release(lease)
            return dict(self._entries.values())

    def raise_if_failed(self) -> None:
        """Raise if the job has opened a file and may not have been given its content."""
        with self._lock:
            if self._error:
                raise self._error
            if any(lease.has_lapsed for lease in self._entries):
                raise KineticError(
                    "Another host's shard may have been read before it was downloaded, as the "
                    "runner was frozen or the reader was no process of the job; retry the task."
                )

    def _release(self, lease: Lease) -> None:
        del self._entries[lease]
        self._leases.release(lease)

    def _fill(self, download: Callable[[Path], None], lease: Lease) -> None:
        with self._lock:
            if lease not in self._entries:
                return
            self._awaited.add(lease)
        try:
            with self._turns, tempfile.TemporaryDirectory(dir=self._drafts) as drafts:
                self.raise_if_failed()
                download(draft := Path(drafts, "shard"))
                # The opener already has the placeholder's inode, so a rename would not reach it.
                before = os.fstat(lease.descriptor)
                with draft.open("rb") as source, open(lease.descriptor, "wb", closefd=False) as to:
                    shutil.copyfileobj(source, to, _BLOCK_BYTES)
                os.utime(lease.descriptor, ns=(before.st_atime_ns, before.st_mtime_ns))
            self.raise_if_failed()
            with self._lock:
                self._release(lease)
        except Exception as error:
            self._error = self._error or error
            self._stop_job()
        finally:
            self._filled_at = time.monotonic()
            self._awaited.discard(lease)
