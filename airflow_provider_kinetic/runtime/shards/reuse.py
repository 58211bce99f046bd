"""With ``cache=``: reusing the shards of earlier jobs, and entering this job's."""

from __future__ import annotations

import functools
from dataclasses import replace

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import ShardPlan
from airflow_provider_kinetic.runtime.contract.retry import Unavailable
from airflow_provider_kinetic.runtime.contract.shards import (
    Shard,
    ShardResult,
    Voucher,
    voucher_key,
)
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import cache_prefix, read_or_none
from airflow_provider_kinetic.runtime.shards.shard_files import ShardFiles
from airflow_provider_kinetic.runtime.stores import Stores


class ShardCache:
    """An entry leads to the outputs of the last job that had its shard, and keeps no copy."""

    def __init__(self, plan: ShardPlan, shard_files: ShardFiles, stores: Stores) -> None:
        self._plan, self._shard_files, self._stores = plan, shard_files, stores
        self._store = shard_files.files.store
        self._last_attempt = functools.cache(self._last_usable_attempt)
        self._explain = functools.cache(shard_files.log)

    def find(self, shard: Shard) -> ShardResult | None:
        """Return a shard's entry, if it may be used and its files are as they were."""
        entry = read_or_none(self._store, ShardResult, self._key(shard))
        # This job's own entry is from a worker that has just finished the shard.
        if entry is None or entry.job_id == self._shard_files.files.job_id:
            return None
        is_usable = entry.attempt <= self._last_attempt(entry.job_id) and self._is_intact(entry)
        return entry if is_usable else None

    def stage(self, shard: Shard, entry: ShardResult) -> ShardResult | None:
        """Copy an entry's files for this job. Return None if one has changed meanwhile."""
        if entry.folder == self._folder(shard):
            return replace(entry, folder="")
        folder = self._shard_files.new_folder()
        try:
            self._shard_files.stage(self._stores.open(entry.folder), entry.sizes, folder)
        except Unavailable:
            raise
        except KineticError:
            return None
        return replace(entry, folder=folder) if self._is_intact(entry) else None

    def save(self, shard: Shard, result: ShardResult) -> None:
        """Enter a shard whose files are in the outputs."""
        entry = replace(result, folder=self._folder(shard))
        entry = replace(entry, versions=_versions(self._stores.open(entry.folder), entry))
        self._store.write(self._key(shard), entry.to_json())

    def _is_intact(self, entry: ShardResult) -> bool:
        now = _versions(self._stores.open(entry.folder), entry)
        if now == entry.versions and now.keys() == entry.sizes.keys():
            return True
        self._explain("Some shards run again, as their earlier outputs have changed or are gone")
        return False

    def _last_usable_attempt(self, job_id: str) -> int:
        """Return the last attempt of a job whose shards may be reused, or 0."""
        voucher = read_or_none(self._store, Voucher, voucher_key(self._plan.cache_key, job_id))
        if voucher is None:
            why = "that job has not ended, or an input changed while it ran"
        elif voucher.began_at < self._plan.reuses_since:
            why = "they are too old, or the task was cleared"
        elif changed := sorted(voucher.modules.items() - self._plan.dag_files.items()):
            why = f"the file {changed[0][0]} changed"
        else:
            return voucher.last_attempt
        self._explain(f"The shards of {job_id} run again: {why}")
        return 0

    def _folder(self, shard: Shard) -> str:
        return f"{self._shard_files.outputs.uri}/{shard.name}"

    def _key(self, shard: Shard) -> str:
        return f"{cache_prefix(self._plan.cache_key)}/shards/{shard.key}.json"


def _versions(folder: Store, entry: ShardResult) -> dict[str, str]:
    """Return the version of each of an entry's files that is there, and can be seen."""
    try:
        found = [info for info in map(folder.describe, entry.sizes) if info]
    except Unavailable:
        raise
    except KineticError:
        return {}
    return {info.key: info.version for info in found if info.size == entry.sizes[info.key]}
