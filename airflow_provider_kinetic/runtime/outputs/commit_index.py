"""Lists a job's commits by parsing the names of their manifests in the store."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from airflow_provider_kinetic.runtime.contract.store import gone_error
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.outputs.manifests import Manifest

# {attempt}-{round}-{solo}-{host}-of-{hosts}.json
_MANIFEST_NAME = re.compile(r".*/(\d+)-(\d+)-(\d+)-(\d+)-of-(\d+)\.json")
# {attempt}-{round}-{host}.json
_VERSION_1_NAME = re.compile(r".*/(\d+)-(\d+)-(\d+)\.json")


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


def last_complete(commits: list[Commit]) -> Commit | None:
    """Return the newest complete commit in a list that is sorted oldest first, or None."""
    return next((commit for commit in reversed(commits) if commit.is_complete), None)


def read_manifest(files: JobFiles, key: str) -> Manifest:
    """Read a manifest, and raise ``KineticError`` if it does not exist."""
    if (manifest := files.read(Manifest, key)) is None:
        raise gone_error(files.store, key)
    return manifest


def read_parts(files: JobFiles, commit: Commit) -> list[Manifest]:
    """Return a commit's manifests, ordered by host."""
    manifests = [read_manifest(files, key) for _, key in sorted(commit.parts.items())]
    # Format version 1 stores the commit's number only in the manifest's name.
    return [replace(part, number=part.number or commit.id.round) for part in manifests]
