"""Reading a file as it was when its folder was listed, while the job may go on writing."""

from __future__ import annotations

import hashlib
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from airflow_provider_kinetic.exceptions import KineticError

_BLOCK_BYTES = 2**20


class FileChanged(KineticError):
    """A file was rewritten or deleted after it was listed."""


class Stamp(NamedTuple):
    """File metadata that changes when the file is written, used to detect changes cheaply."""

    size: int
    # The file's ctime, in nanoseconds.
    changed_at: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_size, status.st_ctime_ns, status.st_ino)

    def has_grown_from(self, earlier: Stamp) -> bool:
        return self.inode == earlier.inode and self.size > earlier.size


@dataclass(frozen=True)
class ListedFile:
    """A regular file at the moment of a listing. What is appended to it later is no part of it."""

    path: Path
    stamp: Stamp

    def is_untouched(self) -> bool:
        return self._stamp_now() == self.stamp

    def digest(self) -> str:
        """Return the SHA-256 of as many bytes as the file had."""
        hasher, left = hashlib.sha256(), self.stamp.size
        with suppress(FileNotFoundError, NotADirectoryError), self.path.open("rb") as file:
            while left and (block := file.read(min(left, _BLOCK_BYTES))):
                hasher.update(block)
                left -= len(block)
        if left:
            raise self._changed()
        return hasher.hexdigest()

    def copy(self, target: Path) -> ListedFile:
        """Copy the file, and raise ``FileChanged`` unless the copy is what was listed."""
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.copyfile(self.path, target)
        except (FileNotFoundError, NotADirectoryError):
            raise self._changed() from None
        if target.stat().st_size > self.stamp.size:
            os.truncate(target, self.stamp.size)
        copy = ListedFile(target, Stamp.of(target.stat()))
        if not self.is_untouched():
            self.check(copy.digest())
        return copy

    def check(self, digest: str) -> None:
        """Raise ``FileChanged`` unless the file is untouched, or has grown from this content."""
        now = self._stamp_now()
        if now == self.stamp:
            return
        if now is None or not now.has_grown_from(self.stamp) or self.digest() != digest:
            raise self._changed()

    def _stamp_now(self) -> Stamp | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return Stamp.of(self.path.stat())
        return None

    def _changed(self) -> FileChanged:
        return FileChanged(
            f"{self.path.name} changed during commit(), so nothing was committed; finish writing "
            "before you commit. Only a file that grows at its end, as a log does, may stay open."
        )
