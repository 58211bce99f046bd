"""Manifests, which list output files with the host and attempt that made each.

Every host has its own folder, and a restart fills each folder with the files of all hosts. So a
host lists only the files that it made or changed, and never its restored copies of other files.
The manifests of a commit are found by their names in the store, and then merged.
"""

from __future__ import annotations

import posixpath
import re
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import takewhile
from typing import Annotated, Any, NamedTuple, Self

from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.name_lists import first_few
from airflow_provider_kinetic.runtime.contract.source_folder import free_name
from airflow_provider_kinetic.runtime.contract.store import Attributes
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

# {attempt}-{round}-{solo}-{host}-of-{hosts}.json
_MANIFEST_NAME = re.compile(r".*/(\d+)-(\d+)-(\d+)-(\d+)-of-(\d+)\.json")
# {attempt}-{round}-{host}.json
_VERSION_1_NAME = re.compile(r".*/(\d+)-(\d+)-(\d+)\.json")


def _read_path(name: str) -> str:
    if {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"{name!r} leads out of its folder")
    return name


def _read_key(key: str) -> str:
    return _read_path(key) if key else ""


# A path that stays inside its folder. Jobs write manifests, so every path is checked on reading.
RelativePath = Annotated[str, _read_path]


class Kind(StrEnum):
    """The file type of an entry in ``output_dir()``."""

    FILE = "file"
    FOLDER = "folder"
    LINK = "link"


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A file, folder or symbolic link of ``output_dir()``."""

    kind: Kind
    # The host, attempt and round that made the entry. A round is the time between two commits of
    # all hosts. Rounds order writes, because hosts share no clock.
    host: int
    attempt: int
    round: int
    # Whether the content came from another host's restored file, as when a folder is renamed.
    is_copy: bool = False
    # The digests of the other hosts' versions that it was written over, after a restart.
    replaces: tuple[str, ...] = ()
    # If its host has rewritten it: the attempt, round and digest of that host's first version.
    first: tuple[int, int, str] | None = None
    # Whether it is in the working directory, for which its name's first folder then stands.
    is_from_work: bool = False
    mode: int | None = None
    mtime_ns: int | None = None
    size: int = 0
    digest: Annotated[str, _read_key] = ""
    # The content's key, relative to the job's folder in the store. Empty until it is uploaded.
    key: Annotated[str, _read_key] = ""
    # A symbolic link's text, and the name in ``output_dir()`` that it resolves to, if any.
    link: str = ""
    target: str | None = None

    @property
    def content(self) -> tuple[Kind, str, str]:
        """A value that is equal for entries with the same content, whichever host made them."""
        return self.kind, self.digest, self.link

    @property
    def precedence(self) -> tuple[int, int, bool]:
        """A sort key: a later write is greater, and in one round an original beats a copy."""
        return self.attempt, self.round, not self.is_copy

    @property
    def origin(self) -> tuple[int, int, str]:
        """The attempt, round and digest with which its host began to write this name."""
        return self.first or (self.attempt, self.round, self.digest)

    def written_over(self, before: Entry) -> Entry:
        """Return this entry with the history of the one whose place it has taken."""
        if before.host == self.host:
            return replace(self, replaces=before.replaces, first=before.origin)
        return replace(self, replaces=(*before.replaces, before.digest))

    def is_rival_of(self, later: Entry) -> bool:
        """Return whether another host's later file is that host's own, and no successor of this.

        Hosts that begin a file in one round each have their own. Those that take turns have one.
        """
        are_files = self.kind is later.kind is Kind.FILE and not self.is_copy
        is_outdated = self.digest in (later.origin[2], *later.replaces)
        return are_files and self.origin[:2] == later.origin[:2] and not is_outdated


# Entries by their path in ``output_dir()``.
Tree = dict[RelativePath, Entry]


@dataclass(frozen=True, kw_only=True)
class Manifest(Document):
    """The list of one host's files in a commit, or at the end of an attempt."""

    VERSION = 2

    files: Tree
    # The commit's number in the log.
    number: int = 0
    # When the commit began, in seconds since the epoch, or 0 if an earlier release made it.
    made_at: float = 0.0
    # A digest of the source and requirements that made the commit.
    code: str = ""
    # How many processes each host had.
    processes: int = 1
    # Whether the large files are this host's shards, which other hosts seldom read.
    sharded: bool = False
    # The last step of each metric, and its value at that step.
    steps: dict[str, int] = field(default_factory=dict)
    values: dict[str, float | str] = field(default_factory=dict)
    # The metrics among them that this host has not logged since it restored them.
    carried: list[str] = field(default_factory=list)
    # The files that were sent with the job, and that this host had deleted.
    deleted: list[RelativePath] = field(default_factory=list)
    # At the end of an attempt: the names that the host's result refers to.
    returned: list[str] = field(default_factory=list)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        if fields.get("version") == 1:
            files = {name: _from_version_1(*entry) for name, entry in fields["files"].items()}
            fields = fields | {"version": 2, "files": files}
        return super().from_dict(fields)


@dataclass(frozen=True, kw_only=True)
class SavedOutputs(Document):
    """Each host's files at a job's success, so that another job can restore them like a commit."""

    # The output location, to which the entries' keys are relative.
    uri: str
    parts: list[Manifest]


def _from_version_1(key: str, size: int) -> dict[str, Any]:
    """Convert a file's entry from version 1 to version 2.

    Version 1 also lists restored copies, but a file's key names the host that uploaded it.
    """
    uploader, digest = key.split("/")
    attempt, host = map(int, uploader.split("-"))
    owner = {"host": host, "attempt": attempt, "round": 0}
    return owner | {"kind": "file", "size": size, "digest": digest, "key": f"commits/files/{key}"}


def merge(parts: Iterable[Tree], reader: int = 0) -> Tree:
    """Merge the hosts' trees into one, in which the latest write of each name wins.

    Among writes of the same round, the host ``reader`` wins, and otherwise the lowest host.
    """
    merged: Tree = {}
    for name, entries in sorted(_group_by_name(parts).items()):
        ancestors = (merged.get(parent) for parent in parents(name))
        if all(parent is None or parent.kind is Kind.FOLDER for parent in ancestors):
            merged[name] = max(entries, key=lambda e: (e.precedence, e.host == reader, -e.host))
    return merged


def merge_for_restart(parts: Sequence[Tree], host: int) -> Tree:
    """Merge the hosts' trees into what one host starts with. Its files win against their rivals."""
    merged = merge(parts, host)
    for part in parts:
        for name, entry in part.items():
            winner = merged.get(name, entry)
            if entry.host == host and winner.host != host and entry.is_rival_of(winner):
                merged[name] = entry
    return merged


def merge_keeping_all(parts: Sequence[Tree], reader: int = 0) -> tuple[Tree, list[str]]:
    """Merge the hosts' trees, and put each file that loses its name under ``hosts/{host}/``.

    :return: The tree, and the new names of those files.
    """
    merged = merge(parts, reader)
    top = free_name("hosts", merged.__contains__)
    moved = {}
    for name, entries in _group_by_name(parts).items():
        outdated = {digest for entry in entries for digest in entry.replaces}
        if name in merged:
            outdated.add(merged[name].digest)
        # In version 1, a host also lists its outdated copies of other hosts' files.
        latest = {entry.host: entry for entry in sorted(entries, key=lambda e: e.precedence)}
        for entry in latest.values():
            if entry.kind is Kind.FILE and not entry.is_copy and entry.digest not in outdated:
                moved[f"{top}/{entry.host}/{name}"] = entry
    return merged | moved, list(moved)


def without_links(tree: Tree) -> Tree:
    """Replace each link with a copy of its target, because buckets have no links.

    The copy keeps the link's text. Links that are broken or form a loop are dropped.
    """

    def expand(name: str, source: str, followed: frozenset[str]) -> Iterator[tuple[str, Entry]]:
        """Yield ``source`` and all entries below it, renamed to ``name``."""
        entry = tree.get(source)
        if entry is None or source in followed:
            return
        if entry.kind is not Kind.LINK:
            yield name, entry
            for child in children[source]:
                yield from expand(f"{name}/{posixpath.basename(child)}", child, followed)
        elif entry.target is not None and not source.startswith(f"{entry.target}/"):
            for copy, original in expand(name, entry.target, followed | {source}):
                yield copy, replace(original, link=entry.link) if copy == name else original

    children: dict[str, list[str]] = defaultdict(list)
    for name in tree:
        children[posixpath.dirname(name)].append(name)
    flat = {name: entry for name, entry in tree.items() if entry.kind is not Kind.LINK}
    for name in tree.keys() - flat.keys():
        flat.update(expand(name, name, frozenset()))
    return flat


def attributes_of(tree: Tree, name: str) -> Attributes:
    """Return the attributes to store with an entry of a tree that ``without_links`` has made."""
    entry = tree[name]
    levels = [entry, *(tree[folder] for folder in takewhile(tree.__contains__, parents(name)))]
    has_times = all(level.mtime_ns is not None for level in levels)
    return Attributes(
        times=tuple(level.mtime_ns or 0 for level in levels) if has_times else (),
        links=tuple(level.link for level in levels),
        is_executable=entry.kind is Kind.FILE and bool((entry.mode or 0) & stat.S_IXUSR),
    )


def conflicts(parts: Iterable[Tree]) -> list[str]:
    """Return the names for which several hosts wrote different content."""
    return [
        name
        for name, entries in sorted(_group_by_name(parts).items())
        if len({entry.content for entry in entries if not entry.is_copy}) > 1
    ]


def files_of(tree: Tree) -> Tree:
    """Return only the regular files of a tree."""
    return {name: entry for name, entry in tree.items() if entry.kind is Kind.FILE}


def without_work(tree: Tree) -> Tree:
    """Return only the entries of ``output_dir()`` itself."""
    return {name: entry for name, entry in tree.items() if not entry.is_from_work}


def parents(name: str) -> Iterator[str]:
    """Yield the folders that contain a path, innermost first."""
    while name := posixpath.dirname(name):
        yield name


def format_names(names: Iterable[str]) -> str:
    """Format up to five names for a log message, with a count of the rest."""
    return first_few(sorted(names))


def _group_by_name(parts: Iterable[Tree]) -> dict[str, list[Entry]]:
    grouped = defaultdict(list)
    for part in parts:
        for name, entry in part.items():
            grouped[name].append(entry)
    return grouped


class CommitId(NamedTuple):
    """Identifies a commit. Ids sort in the order in which the commits were made."""

    attempt: int
    # The number of all-host commits in the attempt, up to and including this commit.
    round: int
    # For a solo commit (all_hosts=False): its number within the round, from 1, and its host.
    # Both are 0 for an all-host commit.
    solo: int = 0
    solo_host: int = 0


@dataclass
class Commit:
    """A commit in the store. It is complete once every participating host has a manifest."""

    id: CommitId
    # The number of manifests that make the commit complete.
    hosts: int
    # The store key of each host's manifest.
    parts: dict[int, str]

    @property
    def is_complete(self) -> bool:
        return len(self.parts) == self.hosts


def manifest_key(files: JobFiles, commit: CommitId, host: int, hosts: int) -> str:
    """Return the store key of one host's manifest for a commit."""
    name = f"{commit.attempt:06}-{commit.round:09}-{commit.solo:09}-{host}"
    return f"{files.commits_prefix}/manifests/{name}-of-{1 if commit.solo else hosts}.json"


def list_commits(files: JobFiles, hosts: int) -> list[Commit]:
    """Return the job's commits, complete or not, oldest first.

    :param hosts: The host count to assume for format version 1, whose names do not include it.
    """
    parts: dict[tuple[CommitId, int], dict[int, str]] = defaultdict(dict)
    for key in files.store.list(f"{files.commits_prefix}/manifests"):
        if name := _MANIFEST_NAME.fullmatch(key):
            attempt, number, solo, host, needed = map(int, name.groups())
            parts[CommitId(attempt, number, solo, host if solo else 0), needed][host] = key
        elif name := _VERSION_1_NAME.fullmatch(key):
            attempt, number, host = map(int, name.groups())
            parts[CommitId(attempt, number), hosts][host] = key
    return [Commit(commit, needed, parts[commit, needed]) for commit, needed in sorted(parts)]


def has_own_commit(files: JobFiles) -> bool:
    """Return whether a job has made a commit, or has begun on its shards."""
    # Attempt 0 has what resume_from= gave it.
    own = (commit.is_complete and commit.id.attempt for commit in list_commits(files, 1))
    return any(own) or files.has_begun_shards()


def last_complete(commits: list[Commit]) -> Commit | None:
    """Return the newest complete commit in a list that is sorted oldest first, or None."""
    return next((commit for commit in reversed(commits) if commit.is_complete), None)


def read_parts(files: JobFiles, commit: Commit) -> list[Manifest]:
    """Return a commit's manifests, ordered by host."""
    manifests = [files.require(Manifest, key) for _, key in sorted(commit.parts.items())]
    # Format version 1 stores the commit's number only in the manifest's name.
    return [replace(part, number=part.number or commit.id.round) for part in manifests]
