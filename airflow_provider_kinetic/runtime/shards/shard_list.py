"""The job's list of shards, on a worker's disk."""

from __future__ import annotations

import gzip
import json
import os
from array import array
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import ShardPlan
from airflow_provider_kinetic.runtime.contract.shards import Shard, listing_key
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.stores.local_files import digest_of


class ShardList:
    """Gives any thread a shard by its number. Only the lines' offsets are in memory."""

    def __init__(self, files: JobFiles, plan: ShardPlan, folder: Path) -> None:
        key, packed = listing_key(files, plan.listing), folder / "list.gz"
        files.store.download(key, packed)
        if digest_of(packed) != plan.listing:
            raise KineticError(f"{files.store.uri}/{key} is damaged; clear the task.")
        self._file = (folder / "list").open("w+b")
        self._offsets = array("q", [0])
        with gzip.open(packed) as lines:
            for line in lines:
                self._offsets.append(self._offsets[-1] + self._file.write(line))
        self._file.flush()
        packed.unlink()

    def __getitem__(self, number: int) -> Shard:
        start, end = self._offsets[number], self._offsets[number + 1]
        return Shard(*json.loads(os.pread(self._file.fileno(), end - start, start)))
