"""Lists of output files, each with the host and attempt that made it, and how they merge.

Every host has a folder of its own, and a restart fills each with the files of all. So a host lists
only what it made or changed, and never the copies that it was given.
"""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, Self

from airflow_provider_kinetic.runtime.contract.documents import Document


def _read_path(name: str) -> str:
    if {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"{name!r} leads out of its folder")
    return name


def _read_key(key: str) -> str:
    return _read_path(key) if key else ""


# A path that cannot lead out of its folder. Jobs write manifests, so each one is checked.
RelativePath = Annotated[str, _read_path]


class Kind(StrEnum):
    """What an entry of ``output_dir()`` is."""

    FILE = "file"
    FOLDER = "folder"
    LINK = "link"


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A file, folder or symbolic link of ``output_dir()``."""

    kind: Kind
    # Who made it. A round is the time between two commits of all hosts, which share no clock.
    host: int
    attempt: int
    round: int
    # Whether its content came from another host's restored file, as when a folder is renamed.
    is_copy: bool = False
    mode: int | None = None
    mtime_ns: int | None = None
    size: int = 0
    digest: str = ""
    # Where the content is, under the job's folder in the store. It is empty until that is sent.
    key: Annotated[str, _read_key] = ""
    # What a link says, and the name in ``output_dir()`` that it leads to, if there is one.
    link: str = ""
    target: str | None = None

    @property
    def content(self) -> tuple[Kind, str, str]:
        return self.kind, self.digest, self.link

    @property
    def precedence(self) -> tuple[int, int, bool]:
        return self.attempt, self.round, not self.is_copy


# Entries by their path in ``output_dir()``.
Tree = dict[RelativePath, Entry]


@dataclass(frozen=True, kw_only=True)
class Manifest(Document):
    """One host's part of a commit, or of an attempt's final files."""

    VERSION = 2

    files: Tree
    # The commit's number in the log.
    number: int = 0
    # A digest of the code that made it.
    code: str = ""
    # The last step of each metric, and its value there.
    steps: dict[str, int] = field(default_factory=dict)
    values: dict[str, float | str] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        if fields.get("version") == 1:
            files = {name: _from_version_1(*entry) for name, entry in fields["files"].items()}
            fields = fields | {"version": 2, "files": files}
        return super().from_dict(fields)


def _from_version_1(key: str, size: int) -> dict[str, Any]:
    """Version 1 lists restored copies too, but a file's key tells who sent it."""
    sender, digest = key.split("/")
    attempt, host = map(int, sender.split("-"))
    owner = {"host": host, "attempt": attempt, "round": 0}
    return owner | {"kind": "file", "size": size, "digest": digest, "key": f"commits/files/{key}"}


def merge(parts: Iterable[Tree], reader: int = 0) -> Tree:
    """Return one tree in which the latest write of each name wins.

    Of those made in the same round, ``reader`` gets its own, and otherwise the lowest host's.
    """
    merged: Tree = {}
    for name, entries in sorted(_by_name(parts).items()):
        above = (merged.get(parent) for parent in parents(name))
        if all(parent is None or parent.kind is Kind.FOLDER for parent in above):
            merged[name] = max(entries, key=lambda e: (e.precedence, e.host == reader, -e.host))
    return merged


def conflicts(parts: Iterable[Tree]) -> list[str]:
    """Return the names under which several hosts made different things."""
    return [
        name
        for name, entries in sorted(_by_name(parts).items())
        if len({entry.content for entry in entries if not entry.is_copy}) > 1
    ]


def without_links(tree: Tree) -> Tree:
    """Replace each link by what it leads to, as a bucket has none. Drop those that loop."""

    def expand(name: str, source: str, links_taken: frozenset[str]) -> Iterator[tuple[str, Entry]]:
        entry = tree.get(source)
        if entry is None or source in links_taken:
            return
        if entry.kind is not Kind.LINK:
            yield name, entry
            for child in children[source]:
                yield from expand(f"{name}/{posixpath.basename(child)}", child, links_taken)
        elif entry.target is not None and not source.startswith(f"{entry.target}/"):
            yield from expand(name, entry.target, links_taken | {source})

    children: dict[str, list[str]] = defaultdict(list)
    for name in tree:
        children[posixpath.dirname(name)].append(name)
    flat = {name: entry for name, entry in tree.items() if entry.kind is not Kind.LINK}
    for name in tree.keys() - flat.keys():
        flat.update(expand(name, name, frozenset()))
    return flat


def files_of(tree: Tree) -> Tree:
    return {name: entry for name, entry in tree.items() if entry.kind is Kind.FILE}


def parents(name: str) -> Iterator[str]:
    while name := posixpath.dirname(name):
        yield name


def some_of(names: Iterable[str]) -> str:
    """Return the first few names, for a line of the log."""
    ordered = sorted(names)
    shown = ", ".join(ordered[:5])
    return shown if len(ordered) <= 5 else f"{shown} and {len(ordered) - 5} more"


def _by_name(parts: Iterable[Tree]) -> dict[str, list[Entry]]:
    grouped = defaultdict(list)
    for part in parts:
        for name, entry in part.items():
            grouped[name].append(entry)
    return grouped
