"""A host's ``output_dir()``: filling it from a commit, and telling what the host made since."""

from __future__ import annotations

import os
import posixpath
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Meter
from airflow_provider_kinetic.runtime.outputs.manifests import (
    Entry,
    Kind,
    Tree,
    files_of,
    merge,
    parents,
)
from airflow_provider_kinetic.runtime.process.descendants import may_write_through_memory
from airflow_provider_kinetic.runtime.stores.local_files import digest_of, place_in
from airflow_provider_kinetic.runtime.stores.transfer import PARALLEL_TRANSFERS, transfer

# A file's times are too coarse to show a change made this soon after the last.
_SETTLED_NANOSECONDS = 2 * 10**9


class Stamp(NamedTuple):
    """What changes whenever a file's content may have."""

    size: int
    changed_at: int
    inode: int

    @classmethod
    def of(cls, path: Path) -> Stamp:
        status = path.stat()
        return cls(status.st_size, status.st_ctime_ns, status.st_ino)


@dataclass(frozen=True)
class Snapshot:
    """The folder at one moment."""

    # All that is on the disk, with the untouched copies of other hosts' files.
    present: Tree
    # What this host made. Where a restore gave it another host's later version, this is its own.
    owned: Tree
    stamps: dict[str, Stamp]


class OutputFolder:
    """One host's folder in one attempt, and who made each thing in it."""

    def __init__(self, path: Path, *, attempt: int, host: int, hosts: int) -> None:
        self.path = path
        self.attempt, self.host, self.hosts = attempt, host, hosts
        # The last that was restored or committed.
        self.last = Snapshot({}, {}, {})
        self._copied_digests: set[str] = set()
        self._digests: dict[str, tuple[Stamp, str]] = {}

    def restore(
        self, parts: Sequence[Tree], download: Callable[[str, Path, Meter], None], log: LogFn
    ) -> None:
        """Fill the folder with every host's part of a commit."""
        # A retry may have fewer hosts, and the files of those that went still need an owner.
        parts = [{n: replace(e, host=e.host % self.hosts) for n, e in p.items()} for p in parts]
        tree = merge(parts, self.host)

        def fetch(name: str, meter: Meter) -> None:
            download(tree[name].key, path := place_in(self.path, name), meter)
            if digest_of(path) != tree[name].digest:
                raise KineticError(
                    f"{name} of the job's last commit is damaged; clear the task to start afresh."
                )

        transfer(fetch, {name: entry.size for name, entry in files_of(tree).items()}, log)
        for name, entry in tree.items():
            path = place_in(self.path, name)
            if entry.kind is Kind.FOLDER:
                path.mkdir(parents=True, exist_ok=True)
            elif entry.kind is Kind.LINK and not path.is_symlink():
                path.symlink_to(entry.link)
        # The deepest first, as a folder's mode may forbid changing what is in it.
        present = {name: self._set_metadata(name, tree[name]) for name in reversed(tree)}
        owned = merge({n: e for n, e in part.items() if e.host == self.host} for part in parts)
        own_digests = {entry.digest for entry in owned.values() if not entry.is_copy}
        self._copied_digests = {entry.digest for entry in files_of(tree).values()} - own_digests
        self.last = Snapshot(present, owned, {})

    def scan(self, round_number: int) -> Snapshot:
        """Read the folder. What is new or changed since ``last`` counts as made in this round."""
        is_mapped = may_write_through_memory(self.path)
        if is_mapped:  # Such a write may leave the file's times as they were.
            self._digests.clear()
        found = dict(self._walk(self.path, "", frozenset(), round_number))
        stamps = {name: Stamp.of(self.path / name) for name in files_of(found)}
        with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
            digests = dict(
                zip(stamps, pool.map(self._digest, stamps, stamps.values()), strict=True)
            )
        if is_mapped:
            self._digests.clear()
        for name, digest in digests.items():
            is_copy = digest in self._copied_digests
            found[name] = replace(
                found[name], digest=digest, size=stamps[name].size, is_copy=is_copy
            )

        present, owned = {}, {}
        for name, entry in found.items():
            before = self.last.present.get(name)
            if before is None or self._was_written(before, entry):
                present[name] = owned[name] = entry
            elif before.host == self.host:
                present[name] = owned[name] = replace(before, mode=entry.mode, target=entry.target)
            else:
                present[name] = before
                if name in self.last.owned:
                    owned[name] = self.last.owned[name]
        for parent in {parent for name in owned for parent in parents(name)} - owned.keys():
            present[parent] = owned[parent] = found[parent]
        return Snapshot(present, owned, stamps)

    def final_files(self, round_number: int) -> Tree:
        """Return what this host owns at its end, reading every file again to be sure of it."""
        self._digests.clear()
        return self.scan(round_number).owned

    def changed_since(self, snapshot: Snapshot) -> str | None:
        """Return the name of a file that is no longer as the snapshot has it."""
        for name, stamp in snapshot.stamps.items():
            path = self.path / name
            if not path.exists() or Stamp.of(path) != stamp:
                return name
        return None

    def _was_written(self, before: Entry, now: Entry) -> bool:
        if before.content != now.content:
            return True
        # Deleting the copies in another host's folder changes its time too.
        if now.kind is Kind.FOLDER and before.host != self.host:
            return False
        return before.mtime_ns != now.mtime_ns

    def _walk(
        self, folder: Path, prefix: str, above: frozenset[Path], round_number: int
    ) -> Iterator[tuple[str, Entry]]:
        above |= {folder.resolve()}
        for path in sorted(folder.iterdir()) if folder.is_dir() else ():
            name, status = prefix + path.name, path.lstat()
            entry = Entry(kind=Kind.LINK, host=self.host, attempt=self.attempt, round=round_number)
            if stat.S_ISLNK(status.st_mode):
                if link := self._as_link(path, name, above):
                    text, target = link
                    yield (
                        name,
                        replace(entry, link=text, target=target, mtime_ns=status.st_mtime_ns),
                    )
                    continue
                status = path.stat()
            entry = replace(entry, mode=stat.S_IMODE(status.st_mode), mtime_ns=status.st_mtime_ns)
            if stat.S_ISREG(status.st_mode):
                yield name, replace(entry, kind=Kind.FILE)
            elif stat.S_ISDIR(status.st_mode):
                yield name, replace(entry, kind=Kind.FOLDER)
                yield from self._walk(path, f"{name}/", above, round_number)

    def _as_link(
        self, path: Path, name: str, above: frozenset[Path]
    ) -> tuple[str, str | None] | None:
        """Return a link's text and target, or None for one whose content must be kept instead."""
        root, real, text = self.path.resolve(), Path(os.path.realpath(path)), str(path.readlink())
        if not real.is_relative_to(root):
            # What is outside the folder will not be there after a restart.
            return None if path.exists() and real not in above else (text, None)
        folder, target = posixpath.dirname(name), real.relative_to(root).as_posix()
        leaves_folder = posixpath.normpath(posixpath.join(folder, text)).startswith(("/", "../"))
        if leaves_folder or path.parent.resolve() != root / folder:
            text = os.path.relpath(real, root / folder)
        return text, target

    def _set_metadata(self, name: str, entry: Entry) -> Entry:
        """Give a restored path its mode and time, and return its entry as the disk now has it."""
        path = self.path / name
        if entry.mtime_ns is not None:
            os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
        if entry.mode is not None and entry.kind is not Kind.LINK:
            path.chmod(entry.mode)
        return replace(entry, mtime_ns=path.lstat().st_mtime_ns)

    def _digest(self, name: str, stamp: Stamp) -> str:
        known_stamp, digest = self._digests.get(name, (None, ""))
        if known_stamp != stamp:
            is_settled = time.time_ns() - stamp.changed_at > _SETTLED_NANOSECONDS
            digest = digest_of(self.path / name)
            if is_settled:
                self._digests[name] = stamp, digest
        return digest
