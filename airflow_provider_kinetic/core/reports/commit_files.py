"""A job's last commit, read where it was stored. That works while the job runs."""

from __future__ import annotations

import time
from dataclasses import dataclass

from airflow_provider_kinetic.core.monitor import last_commit
from airflow_provider_kinetic.core.reports.outputs import JobOutputs
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.store import ObjectInfo
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.outputs import manifests
from airflow_provider_kinetic.runtime.outputs.manifests import Kind, Tree


@dataclass(frozen=True, kw_only=True)
class CommitFiles(JobOutputs):
    """The files of a commit by their names. The store has them by their digests."""

    number: int
    tree: Tree
    job_prefix: str

    @classmethod
    def last(cls, files: JobFiles, record: JobRecord) -> CommitFiles | None:
        """Return the last commit that an attempt made or was given, if the store still has it."""
        commits = manifests.list_commits(files, record.hosts)
        commit = manifests.last_complete([c for c in commits if c.id.attempt <= record.attempt])
        if commit is None:
            return None
        number, tree = last_commit.read(files, commit)
        sizes = {n if e.kind is Kind.FILE else f"{n}/": e.size for n, e in tree.items()}
        return cls(files.store, sizes, number=number, tree=tree, job_prefix=files.prefix)

    def find(self, name: str) -> ObjectInfo | None:
        if (entry := self.tree.get(name)) is None or entry.kind is not Kind.FILE:
            return None
        attributes = manifests.attributes_of(self.tree, name)
        return ObjectInfo(name, entry.size, time.time(), entry.digest, attributes)

    def key_of(self, name: str) -> str:
        return f"{self.job_prefix}/{self.tree[name].key}"

    def is_intact(self, found: ObjectInfo, sha256: str) -> bool:
        return sha256 == found.version
