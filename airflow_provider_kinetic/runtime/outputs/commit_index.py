"""Which commits the store has, read from the names of their manifests."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.outputs.manifests import Manifest

_NAME = re.compile(r".*/(\d+)-(\d+)-(\d+)-(\d+)-of-(\d+)\.json")
_VERSION_1_NAME = re.compile(r".*/(\d+)-(\d+)-(\d+)\.json")


class CommitId(NamedTuple):
    """A later commit has a greater id."""

    attempt: int
    # How many commits of all hosts the attempt has made, with this one.
    round: int
    # For a commit of one host alone, its place among those since that round, and the host.
    solo: int = 0
    solo_host: int = 0


@dataclass
class Commit:
    """A commit in the store. It counts once it has a manifest from each host that takes part."""

    id: CommitId
    hosts: int
    # Each manifest's key, by its host.
    parts: dict[int, str]

    @property
    def is_complete(self) -> bool:
        return len(self.parts) == self.hosts


def manifest_key(files: JobFiles, commit: CommitId, host: int, hosts: int) -> str:
    name = f"{commit.attempt:06}-{commit.round:09}-{commit.solo:09}-{host}"
    return f"{files.commits_prefix}/manifests/{name}-of-{1 if commit.solo else hosts}.json"


def list_commits(files: JobFiles, hosts: int) -> list[Commit]:
    """Return the oldest first. ``hosts`` is for version 1, whose names do not say how many."""
    parts: dict[tuple[CommitId, int], dict[int, str]] = defaultdict(dict)
    for key in files.store.list(f"{files.commits_prefix}/manifests"):
        if name := _NAME.fullmatch(key):
            attempt, number, solo, host, needed = map(int, name.groups())
            parts[CommitId(attempt, number, solo, host if solo else 0), needed][host] = key
        elif name := _VERSION_1_NAME.fullmatch(key):
            attempt, number, host = map(int, name.groups())
            parts[CommitId(attempt, number), hosts][host] = key
    return [Commit(commit, needed, parts[commit, needed]) for commit, needed in sorted(parts)]


def last_complete(commits: list[Commit]) -> Commit | None:
    return next((commit for commit in reversed(commits) if commit.is_complete), None)


def read_manifest(files: JobFiles, key: str) -> Manifest:
    if (manifest := files.read(Manifest, key)) is None:
        raise KineticError(f"{files.store.uri}/{key} is gone from the store.")
    return manifest


def read_parts(files: JobFiles, commit: Commit) -> list[Manifest]:
    """Return a commit's manifests, the lowest host's first."""
    manifests = [read_manifest(files, key) for _, key in sorted(commit.parts.items())]
    # Version 1 has a commit's number only in its name.
    return [replace(each, number=each.number or commit.id.round) for each in manifests]
