"""A host's ``output_dir()``: restores it from a commit, and detects what changed since."""

from __future__ import annotations

import functools
import os
import posixpath
import shutil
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
from airflow_provider_kinetic.runtime.outputs import manifests
from airflow_provider_kinetic.runtime.outputs.manifests import Entry, Kind, Tree, files_of
from airflow_provider_kinetic.runtime.process.descendants import may_write_through_memory
from airflow_provider_kinetic.runtime.stores.local_files import digest_of, safe_join
from airflow_provider_kinetic.runtime.stores.transfer import PARALLEL_TRANSFERS, transfer

# File timestamps are coarse, so a second write this soon after the first may not change them. The
# digest of a file that changed more recently than this is not cached.
_SETTLED_NANOSECONDS = 2 * 10**9


class Stamp(NamedTuple):
    """File metadata that changes when the file is written, used to detect changes cheaply."""

    size: int
    # The file's ctime, in nanoseconds.
    changed_at: int
    inode: int

    @classmethod
    def of(cls, path: Path) -> Stamp:
        status = path.stat()
        return cls(status.st_size, status.st_ctime_ns, status.st_ino)


@dataclass(frozen=True)
class Snapshot:
    """The contents of ``output_dir()`` at one moment."""

    # Everything on disk, including unmodified copies of other hosts' files.
    present: Tree
    # The entries that this host wrote. If a restore put another host's later version of a file on
    # disk, this still lists this host's version.
    owned: Tree
    # The stamp of each regular file, by its path in the folder.
    stamps: dict[str, Stamp]


@dataclass(frozen=True)
class Capture:
    """What it takes to make a ``Snapshot`` later, while ``output_dir()`` goes on changing."""

    # Everything in the folder, without digests.
    entries: Tree
    stamps: dict[str, Stamp]
    # The digests of the files that are stored already.
    digests: dict[str, str]
    # The folder with a copy of each other file.
    copies: Path
    # When the files were read, in nanoseconds. 0 if their stamps do not show every change.
    made_at: int


class OutputFolder:
    """One host's ``output_dir()`` during one attempt. Tracks which host wrote each entry."""

    def __init__(self, path: Path, *, attempt: int, host: int, hosts: int) -> None:
        self.path = path
        self.attempt, self.host, self.hosts = attempt, host, hosts
        # The snapshot that was last restored or committed.
        self.last = Snapshot({}, {}, {})
        # Digests of the restored files that only other hosts wrote.
        self._copied_digests: set[str] = set()
        # A cache of each file's digest, valid while its stamp is unchanged.
        self._digests: dict[str, tuple[Stamp, str]] = {}

    def restore(
        self, parts: Sequence[Tree], download: Callable[[str, Path, Meter], None], log: LogFn
    ) -> None:
        """Download every host's part of a commit into the folder, and verify the digests."""
        # A retry may have fewer hosts, so reassign the files of the hosts that are gone.
        parts = [self._with_existing_hosts(part) for part in parts]
        tree = manifests.merge(parts, self.host)

        def fetch(name: str, meter: Meter) -> None:
            path = safe_join(self.path, name)
            download(tree[name].key, path, meter)
            if digest_of(path) != tree[name].digest:
                raise KineticError(
                    f"{name} of the job's last commit is damaged; clear the task to start afresh."
                )

        transfer(fetch, {name: entry.size for name, entry in files_of(tree).items()}, log)
        for name, entry in tree.items():
            path = safe_join(self.path, name)
            if entry.kind is Kind.FOLDER:
                path.mkdir(parents=True, exist_ok=True)
            elif entry.kind is Kind.LINK and not path.is_symlink():
                path.symlink_to(entry.link)
        # Children before parents, because a folder's mode may forbid changing its contents.
        present = {name: self._set_metadata(name, tree[name]) for name in reversed(tree)}
        own_parts = [{n: e for n, e in part.items() if e.host == self.host} for part in parts]
        owned = manifests.merge(own_parts)
        own_digests = {entry.digest for entry in owned.values() if not entry.is_copy}
        self._copied_digests = {entry.digest for entry in files_of(tree).values()} - own_digests
        self.last = Snapshot(present, owned, {})

    def scan(self, round_number: int) -> Snapshot:
        """Take a snapshot. Entries added or modified since ``last`` get this round number."""
        entries, stamps, made_at = self._list(round_number)
        return self.snapshot_of(Capture(entries, stamps, self._cached(stamps), self.path, made_at))

    def capture(self, round_number: int, copies: Path) -> Capture:
        """Copy the files that may have changed since ``last``. Hashing them would take longer."""
        entries, stamps, made_at = self._list(round_number)
        stored = {entry.digest for entry in files_of(self.last.present).values()}
        digests = {n: digest for n, digest in self._cached(stamps).items() if digest in stored}

        def copy(name: str) -> None:
            (copies / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.path / name, copies / name)

        with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
            list(pool.map(copy, stamps.keys() - digests.keys()))
        return Capture(entries, stamps, digests, copies, made_at)

    def snapshot_of(self, capture: Capture) -> Snapshot:
        """Hash the captured files, and work out which of them this host has written."""
        entries, stamps = dict(capture.entries), capture.stamps
        with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
            digests = list(pool.map(functools.partial(self._digest, capture), stamps))
        for (name, stamp), digest in zip(stamps.items(), digests, strict=True):
            is_copy = digest in self._copied_digests
            entries[name] = replace(entries[name], digest=digest, size=stamp.size, is_copy=is_copy)

        present, owned = {}, {}
        for name, entry in entries.items():
            before = self.last.present.get(name)
            if before is None or self._was_modified(before, entry):
                present[name] = owned[name] = entry
            elif before.host == self.host:
                present[name] = owned[name] = replace(before, mode=entry.mode, target=entry.target)
            else:
                present[name] = before
                if name in self.last.owned:
                    owned[name] = self.last.owned[name]
        parents = {parent for name in owned for parent in manifests.parents(name)}
        for parent in parents - owned.keys():
            present[parent] = owned[parent] = entries[parent]
        return Snapshot(present, owned, stamps)

    def final_files(self, round_number: int) -> Tree:
        """Return the entries that this host owns, hashing every file again without the cache."""
        self._digests.clear()
        return self.scan(round_number).owned

    def check_unchanged(self, stamps: dict[str, Stamp]) -> None:
        """Raise if a file has been changed or deleted since its stamp was taken."""
        for name, stamp in stamps.items():
            path = self.path / name
            if not path.exists() or Stamp.of(path) != stamp:
                raise KineticError(
                    f"{name} changed during commit(), so nothing was committed; finish writing "
                    "before you commit, and keep files that are still open outside output_dir()."
                )

    def _list(self, round_number: int) -> tuple[Tree, dict[str, Stamp], int]:
        """Return the folder's entries, its files' stamps, and the time for ``Capture.made_at``."""
        made_at = time.time_ns()
        if may_write_through_memory(self.path):  # That may not update a file's timestamps.
            self._digests.clear()
            made_at = 0
        entries = dict(self._walk(self.path, "", frozenset(), round_number))
        return entries, {name: Stamp.of(self.path / name) for name in files_of(entries)}, made_at

    def _cached(self, stamps: dict[str, Stamp]) -> dict[str, str]:
        """Return the digests of the files whose size, ctime and inode have not changed."""
        known = self._digests.items()
        return {name: digest for name, (stamp, digest) in known if stamps.get(name) == stamp}

    def _was_modified(self, before: Entry, now: Entry) -> bool:
        if before.content != now.content:
            return True
        # Ignore the mtime of another host's folder: deleting restored copies in it changes that.
        if now.kind is Kind.FOLDER and before.host != self.host:
            return False
        return before.mtime_ns != now.mtime_ns

    def _walk(
        self, folder: Path, prefix: str, ancestors: frozenset[Path], round_number: int
    ) -> Iterator[tuple[str, Entry]]:
        """Yield the name and entry of everything under ``folder``, without digests.

        :param ancestors: The resolved folders that are being walked, to detect symlink loops.
        """
        ancestors |= {folder.resolve()}
        for path in sorted(folder.iterdir()) if folder.is_dir() else ():
            name, status = prefix + path.name, path.lstat()
            entry = Entry(kind=Kind.LINK, host=self.host, attempt=self.attempt, round=round_number)
            if stat.S_ISLNK(status.st_mode):
                if link := self._as_link(path, name, ancestors):
                    text, target = link
                    entry = replace(entry, link=text, target=target, mtime_ns=status.st_mtime_ns)
                    yield name, entry
                    continue
                status = path.stat()
            entry = replace(entry, mode=stat.S_IMODE(status.st_mode), mtime_ns=status.st_mtime_ns)
            if stat.S_ISREG(status.st_mode):
                yield name, replace(entry, kind=Kind.FILE)
            elif stat.S_ISDIR(status.st_mode):
                yield name, replace(entry, kind=Kind.FOLDER)
                yield from self._walk(path, f"{name}/", ancestors, round_number)

    def _as_link(
        self, path: Path, name: str, ancestors: frozenset[Path]
    ) -> tuple[str, str | None] | None:
        """Return a symlink's text and its target inside the folder, if it has one there.

        Return None instead if the link must be stored as a copy of what it points to.
        """
        root = self.path.resolve()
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

    def _set_metadata(self, name: str, entry: Entry) -> Entry:
        """Apply a restored entry's mode and mtime, and return it with the mtime on disk."""
        path = self.path / name
        if entry.mtime_ns is not None:
            os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
        if entry.mode is not None and entry.kind is not Kind.LINK:
            path.chmod(entry.mode)
        return replace(entry, mtime_ns=path.lstat().st_mtime_ns)

    def _with_existing_hosts(self, tree: Tree) -> Tree:
        return {name: replace(entry, host=entry.host % self.hosts) for name, entry in tree.items()}

    def _digest(self, capture: Capture, name: str) -> str:
        if name in capture.digests:
            return capture.digests[name]
        stamp, digest = capture.stamps[name], digest_of(capture.copies / name)
        if capture.made_at - stamp.changed_at > _SETTLED_NANOSECONDS:
            self._digests[name] = stamp, digest
        return digest
