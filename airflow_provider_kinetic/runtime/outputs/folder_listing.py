"""Lists the files that a host has to save, and reads them as they were while the job writes on."""

from __future__ import annotations

import hashlib
import os
import posixpath
import shutil
import stat
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.source_folder import WORK_FOLDER, free_name
from airflow_provider_kinetic.runtime.outputs import manifests
from airflow_provider_kinetic.runtime.outputs.manifests import Entry, Kind, Tree
from airflow_provider_kinetic.runtime.outputs.working_directory import WorkingDirectory

_BLOCK_BYTES = 2**20


class FileChanged(KineticError):
    """A file was rewritten or deleted after it was listed."""


class Stamp(NamedTuple):
    """File metadata that changes when the file is written, used to detect changes cheaply."""

    size: int
    # The file's ctime, in nanoseconds.
    changed_at: int
    inode: int
    modified_at: int
    # Two overlays of one input give their own copies of a file the same inode.
    device: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(
            status.st_size, status.st_ctime_ns, status.st_ino, status.st_mtime_ns, status.st_dev
        )

    def has_grown_from(self, earlier: Stamp) -> bool:
        return self.inode == earlier.inode and self.size > earlier.size


@dataclass(frozen=True)
class ListedFile:
    """A regular file at the moment of a listing. What is appended to it later is no part of it."""

    path: Path
    stamp: Stamp

    def is_untouched(self) -> bool:
        return self.stamp_now() == self.stamp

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
        now = self.stamp_now()
        if now == self.stamp:
            return
        if now is None or not now.has_grown_from(self.stamp) or self.digest() != digest:
            raise self._changed()

    def stamp_now(self) -> Stamp | None:
        with suppress(FileNotFoundError, NotADirectoryError):
            return Stamp.of(self.path.stat())
        return None

    def _changed(self) -> FileChanged:
        return FileChanged(
            f"{self.path.name} changed during commit(), so nothing was committed; finish writing "
            "before you commit. Only a file that grows at its end, as a log does, may stay open."
        )


class Listing:
    """The entries of ``output_dir()`` and of the working directory's new files, without digests.

    :param blank: An entry with the host, attempt and round that every entry gets.
    """

    def __init__(self, root: Path, work: WorkingDirectory | None, blank: Entry) -> None:
        self.entries: Tree = {}
        self.files: dict[str, ListedFile] = {}
        self._root = root
        self._work = work
        self._blank = blank
        if root.is_dir():
            self._add_folder(root, "", frozenset())
        if work:
            self._add_working_directory(work)

    def _add_folder(self, folder: Path, prefix: str, ancestors: frozenset[Path]) -> None:
        """Add everything under a folder. ``ancestors`` are being walked, and show link loops."""
        ancestors |= {folder.resolve()}
        for path in sorted(folder.iterdir()):
            name, status = prefix + path.name, path.lstat()
            if stat.S_ISLNK(status.st_mode):
                if self._work and self._work.is_placeholder(path) and not path.exists():
                    continue
                if link := self._as_link(path, name, ancestors):
                    self._add(
                        name, path, status, replace(self._blank, link=link[0], target=link[1])
                    )
                    continue
                status = path.stat()
            self._add(name, path, status, self._blank)
            if stat.S_ISDIR(status.st_mode):
                self._add_folder(path, f"{name}/", ancestors)

    def _add_working_directory(self, work: WorkingDirectory) -> None:
        top, files = free_name(WORK_FOLDER, self.entries.__contains__), work.new_files()
        blank = replace(self._blank, is_from_work=True)
        has_files = {*files, *(folder for name in files for folder in manifests.parents(name))}
        for inner, path in files.items():
            name, entry = f"{top}/{inner}", blank
            with suppress(FileNotFoundError):  # It was a temporary file.
                is_link = path.is_symlink() and not work.is_placeholder(path)
                if is_link:
                    # A link to anything else, such as an input, holds nothing of the job's.
                    if (target := work.name_of(Path(os.path.realpath(path)))) not in has_files:
                        continue
                    text = os.path.relpath(os.path.realpath(path), path.parent)
                    entry = replace(blank, link=text, target=f"{top}/{target}")
                self._add(name, path, path.stat(follow_symlinks=not is_link), entry)
                for folder in manifests.parents(name):
                    if folder not in self.entries:
                        real = work.path_of(folder.partition("/")[2])
                        self._add(folder, real, real.stat(), blank)

    def _add(self, name: str, path: Path, status: os.stat_result, entry: Entry) -> None:
        entry = replace(entry, mtime_ns=status.st_mtime_ns)
        mode = stat.S_IMODE(status.st_mode)
        if stat.S_ISLNK(status.st_mode):
            self.entries[name] = replace(entry, kind=Kind.LINK)
        elif stat.S_ISDIR(status.st_mode):
            self.entries[name] = replace(entry, kind=Kind.FOLDER, mode=mode)
        elif stat.S_ISREG(status.st_mode):
            self.entries[name] = replace(entry, kind=Kind.FILE, mode=mode, size=status.st_size)
            self.files[name] = ListedFile(path, Stamp.of(status))

    def _as_link(
        self, path: Path, name: str, ancestors: frozenset[Path]
    ) -> tuple[str, str | None] | None:
        """Return a symlink's text and its target inside the folder, if it has one there.

        Return None instead if the link must be stored as a copy of what it points to.
        """
        root = self._root.resolve()
        real = Path(os.path.realpath(path))
        text = str(path.readlink())
        if not real.is_relative_to(root):
            # A target outside the folder will be gone after a restart, so copy it if possible.
            return None if path.exists() and real not in ancestors else (text, None)
        folder, target = posixpath.dirname(name), real.relative_to(root).as_posix()
        leaves_folder = posixpath.normpath(posixpath.join(folder, text)).startswith(("/", "../"))
        if leaves_folder or path.parent.resolve() != root / folder:
            text = os.path.relpath(real, root / folder)
        return text, target
