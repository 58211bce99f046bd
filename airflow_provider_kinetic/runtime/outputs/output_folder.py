"""A host's files to save: restores them from a commit, and detects what changed since."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from airflow_provider_kinetic.runtime.contract.retry import RESTORE_POLICY, LogFn, retry
from airflow_provider_kinetic.runtime.contract.scratch import RESTART_FOLDER
from airflow_provider_kinetic.runtime.contract.store import Meter
from airflow_provider_kinetic.runtime.outputs import manifests
from airflow_provider_kinetic.runtime.outputs.copies import Copies
from airflow_provider_kinetic.runtime.outputs.folder_listing import (
    FileChanged,
    ListedFile,
    Listing,
    Stamp,
)
from airflow_provider_kinetic.runtime.outputs.leases import Leases
from airflow_provider_kinetic.runtime.outputs.manifests import Entry, Kind, Tree, files_of
from airflow_provider_kinetic.runtime.outputs.placeholders import Placeholders
from airflow_provider_kinetic.runtime.outputs.working_directory import WorkingDirectory
from airflow_provider_kinetic.runtime.process.descendants import may_write_through_memory
from airflow_provider_kinetic.runtime.stores.local_files import safe_join
from airflow_provider_kinetic.runtime.stores.transfer import PARALLEL_TRANSFERS, transfer

# File timestamps are coarse, so a second write this soon after the first may not change them. The
# digest of a file that changed more recently than this is not cached.
_SETTLED_NANOSECONDS = 2 * 10**9

# Downloads a committed file, given its name and entry, and verifies it.
Download = Callable[[str, Entry, Path, Meter], None]


@dataclass(frozen=True)
class Snapshot:
    """The contents of a host's folders at one moment."""

    # Everything on disk, including unmodified copies of other hosts' files.
    present: Tree
    # The entries that this host wrote. If a restore put another host's later version of a file on
    # disk, this still lists this host's version.
    owned: Tree


@dataclass(frozen=True)
class Capture:
    """What it takes to make a ``Snapshot``, while the job may go on writing."""

    # Everything in the folders. Only placeholders have digests and keys.
    entries: Tree
    # Where each file is read: in its place, or from a copy.
    files: dict[str, ListedFile]
    copies: Copies
    # The stamps of the files in their places, and the digests that are known so far.
    stamps: dict[str, Stamp]
    digests: dict[str, str]
    # When the files were listed, in nanoseconds. 0 if their stamps do not show every change.
    made_at: int
    # Files that may be rewritten meanwhile without failing the commit, and those that were. The
    # commit has these as the one before had them.
    optional: set[str]
    passed_over: set[str] = field(default_factory=set)
    # The files that were sent with the job, and that it has deleted.
    deleted: list[str] = field(default_factory=list)

    @contextmanager
    def reading(self, name: str) -> Iterator[ListedFile]:
        """Yield a file, and pass it over if it is optional and turns out to have changed."""
        try:
            with self.copies.reading(name) as file:
                yield file
        except FileChanged:
            if name not in self.optional:
                raise
            self.passed_over.add(name)

    def check_unchanged(self) -> None:
        """Raise ``FileChanged`` if a file that the commit needs has been rewritten or deleted."""
        for name in self.files.keys() - self.optional:
            with self.reading(name) as file:
                file.check(self.digests[name])


class OutputFolder:
    """One host's ``output_dir()`` and working directory during one attempt.

    It tracks which host wrote each entry.

    :param stop_job: Called if a file that the job is waiting for cannot be downloaded.
    """

    def __init__(
        self,
        path: Path,
        *,
        attempt: int,
        host: int,
        hosts: int,
        work: WorkingDirectory | None = None,
        stop_job: Callable[[], object] = lambda: None,
    ) -> None:
        self.path, self.work = path, work
        self.attempt, self.host, self.hosts = attempt, host, hosts
        self._leases = Leases()
        self._copies = Copies({}, self._leases)
        self.placeholders = Placeholders(self._leases, path.parent, stop_job)
        # The snapshot that was last restored or committed.
        self.last = Snapshot({}, {})
        # Digests of the restored files that only other hosts wrote.
        self._copied_digests: set[str] = set()
        # A cache of each file's digest, valid while its stamp is unchanged.
        self._digests: dict[str, tuple[Stamp, str]] = {}

    def path_of(self, name: str, entry: Entry) -> Path:
        """Return where an entry is on this host's disk."""
        if entry.is_from_work and self.work:
            return self.work.path_of(name.partition("/")[2])
        return safe_join(self.path, name)

    def restore(
        self, parts: Sequence[Tree], download: Download, log: LogFn, later: Set[str] = frozenset()
    ) -> None:
        """Download every host's part of a commit into the folder.

        :param later: The digests of the files to download only when they are opened.
        """
        # A retry may have fewer hosts, so reassign the files of the hosts that are gone.
        parts = [self._with_existing_hosts(part) for part in parts]
        tree = manifests.merge_for_restart(parts, self.host)
        for name, entry in tree.items():
            if self.work and self.work.is_placeholder(path := self.path_of(name, entry)):
                path.unlink()

        def fetch(name: str, meter: Meter) -> None:
            download(name, tree[name], self.path_of(name, tree[name]), meter)

        def fetch_later(name: str, draft: Path) -> None:
            move = functools.partial(download, name, tree[name])
            retry(lambda: transfer(move, {draft: tree[name].size}, log), log, RESTORE_POLICY)

        sizes = {name: entry.size for name, entry in files_of(tree).items()}
        transfer(fetch, {n: size for n, size in sizes.items() if tree[n].digest not in later}, log)
        refused = {}
        for name in (name for name in sizes if tree[name].digest in later):
            path = self.path_of(name, tree[name])
            if not self.placeholders.add(path, tree[name], functools.partial(fetch_later, name)):
                refused[name] = sizes[name]
        if refused:
            log(f"Downloading {len(refused)} shard(s) of other hosts, as no file lease was granted")
            transfer(fetch, refused, log)
        if count := len(self.placeholders.by_inode()):
            log(f"{count} shard(s) of other hosts will be downloaded only if the job opens them")
        for name, entry in tree.items():
            path = self.path_of(name, entry)
            if entry.kind is Kind.FOLDER:
                path.mkdir(parents=True, exist_ok=True)
            elif entry.kind is Kind.LINK and not os.path.lexists(path):
                path.symlink_to(entry.link)
        # Children before parents, because a folder's mode may forbid changing its contents.
        present = {name: self._set_metadata(name, tree[name]) for name in reversed(tree)}
        own_parts = [{n: e for n, e in part.items() if e.host == self.host} for part in parts]
        owned = manifests.merge(own_parts)
        own_digests = {entry.digest for entry in owned.values() if not entry.is_copy}
        self._copied_digests = {entry.digest for entry in files_of(tree).values()} - own_digests
        self.last = Snapshot(present, owned)

    def listing(self, round_number: int = 0) -> Listing:
        blank = Entry(kind=Kind.FILE, host=self.host, attempt=self.attempt, round=round_number)
        return Listing(self.path, self.work, blank)

    def capture(
        self,
        round_number: int,
        copies: Path | None = None,
        *,
        optional_up_to: int = -1,
        unfinished: Set[str] = frozenset(),
    ) -> Capture:
        """List the folders. Entries added or modified since ``last`` get this round number.

        :param copies: A folder for ``Copies`` of the files that may have changed since ``last``, so
            that the job can go on at once. They last until ``discard_copies`` or the next capture.
        :param optional_up_to: The size of the largest file of ``output_dir()`` that may be passed
            over. Any of the working directory's may, as libraries keep their own files there.
        :param unfinished: The files to pass over in any case.
        """
        self.discard_copies()
        made_at = time.time_ns()
        self.placeholders.raise_if_failed()
        not_downloaded = self.placeholders.by_inode()
        listing = self.listing(round_number)
        entries, files = listing.entries, listing.files
        for name, file in list(files.items()):
            if (shard := not_downloaded.get(file.stamp.inode)) and shard.size == file.stamp.size:
                entries[name] = replace(entries[name], digest=shard.digest, key=shard.key)
                del files[name]
        if may_write_through_memory(self.path, *([self.work.root] if self.work else [])):
            self._digests.clear()  # That may not update a file's timestamps.
            made_at = 0
        stamps = {name: file.stamp for name, file in files.items()}
        stored = {entry.digest for entry in files_of(self.last.present).values()}
        digests = {
            name: digest
            for name, (stamp, digest) in self._digests.items()
            if stamps.get(name) == stamp and digest in stored
        }
        optional = {
            n for n in files if entries[n].is_from_work or entries[n].size <= optional_up_to
        }
        passed_over = files.keys() & unfinished
        deleted = self.work.deleted() if self.work else []
        optional |= passed_over
        self._copies = Copies(files, self._leases)
        capture = Capture(
            entries, files, self._copies, stamps, digests, made_at, optional, passed_over, deleted
        )
        if copies:
            self._keep_changed_files(capture, copies)
        return capture

    def discard_copies(self) -> None:
        self._copies.discard()

    def snapshot_of(self, capture: Capture) -> Snapshot:
        """Hash the captured files, and work out which of them this host has written."""
        unknown = capture.files.keys() - capture.digests.keys() - capture.passed_over
        with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
            list(pool.map(lambda name: self._hash(capture, name), unknown))

        present, owned = {}, {}
        for name, entry in capture.entries.items():
            before = self.last.present.get(name)
            if name in capture.passed_over:
                if before is None or before.kind is not Kind.FILE:
                    continue
                entry = before
            elif digest := capture.digests.get(name, entry.digest):
                entry = replace(entry, digest=digest, is_copy=digest in self._copied_digests)
            if before is None:
                present[name] = owned[name] = entry
            elif self._was_modified(before, entry):
                present[name] = owned[name] = entry.written_over(before)
            elif before.host == self.host:
                present[name] = owned[name] = replace(before, mode=entry.mode, target=entry.target)
            else:
                present[name] = before
                if name in self.last.owned:
                    owned[name] = self.last.owned[name]
        parents = {parent for name in owned for parent in manifests.parents(name)}
        for parent in parents - owned.keys():
            present[parent] = owned[parent] = capture.entries[parent]
        return Snapshot(present, owned)

    def final_files(self, round_number: int) -> Tree:
        """Return the entries that this host owns, hashing every file again without the cache."""
        self._digests.clear()
        capture = self.capture(round_number)
        # A file of the working directory to which output_dir() has a link is saved once.
        saved = {stamp for n, stamp in capture.stamps.items() if n not in capture.optional}
        twice = {
            n for n, stamp in capture.stamps.items() if n in capture.optional and stamp in saved
        }
        left_out = twice | set(filter(_is_for_restarts, capture.entries))
        capture.passed_over.update(left_out)
        owned = self.snapshot_of(capture).owned
        kept = {name: entry for name, entry in owned.items() if name not in left_out}
        filled = {parent for name in files_of(kept) for parent in manifests.parents(name)}
        return {
            name: entry
            for name, entry in kept.items()
            if not entry.is_from_work or entry.kind is not Kind.FOLDER or name in filled
        }

    def _keep_changed_files(self, capture: Capture, folder: Path) -> None:
        """Hold or copy each file that is not stored already, and leave the others out."""

        def keep(name: str) -> None:
            with capture.reading(name):
                capture.copies.keep(name)

        listed = dict(capture.files)
        changed = listed.keys() - capture.digests.keys() - capture.passed_over
        capture.copies.use_folder(folder)
        with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
            list(pool.map(keep, sorted(changed, key=capture.stamps.__getitem__)))
        for name in listed.keys() - capture.optional:
            if not listed[name].is_untouched():
                with capture.reading(name) as kept:
                    listed[name].check(capture.digests.get(name) or kept.digest())
        for name in listed.keys() - changed:
            del capture.files[name]

    def _hash(self, capture: Capture, name: str) -> None:
        with capture.reading(name) as file:
            digest = file.digest()
            file.check(digest)
            capture.digests[name], stamp = digest, capture.stamps[name]
            is_settled = capture.made_at - stamp.changed_at > _SETTLED_NANOSECONDS
            if is_settled or _is_for_restarts(name):
                self._digests[name] = stamp, digest

    def _was_modified(self, before: Entry, now: Entry) -> bool:
        if before.content != now.content:
            return True
        # Ignore the mtime of another host's folder: deleting restored copies in it changes that.
        if now.kind is Kind.FOLDER and before.host != self.host:
            return False
        return before.mtime_ns != now.mtime_ns

    def _set_metadata(self, name: str, entry: Entry) -> Entry:
        """Apply a restored entry's mode and mtime, and return it with the mtime on disk."""
        path = self.path_of(name, entry)
        if entry.mtime_ns is not None:
            os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
        if entry.mode is not None and entry.kind is not Kind.LINK:
            path.chmod(entry.mode)
        stamp = Stamp.of(path.lstat())
        # However coarse the timestamps are, a write would move the older one.
        if entry.kind is Kind.FILE and stamp.modified_at < stamp.changed_at:
            self._digests[name] = stamp, entry.digest
        return replace(entry, mtime_ns=stamp.modified_at)

    def _with_existing_hosts(self, tree: Tree) -> Tree:
        return {name: replace(entry, host=entry.host % self.hosts) for name, entry in tree.items()}


def _is_for_restarts(name: str) -> bool:
    return name.partition("/")[0] == RESTART_FOLDER
