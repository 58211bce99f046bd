"""Reading a job's stored list of shards, in order or by number."""

from __future__ import annotations

import gzip
import json
import os
import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import ShardPlan
from airflow_provider_kinetic.runtime.contract.shards import Shard, listing_key
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.stores.local_files import digest_of


class ShardList:
    """Gives any thread a shard by its number. Only the lines' offsets are in memory."""

    def __init__(self, files: JobFiles, plan: ShardPlan, folder: Path) -> None:
        self._file = (folder / "list").open("w+b")
        self._offsets = array("q", [0])
        for line in _lines(files, plan.listing, folder):
            self._offsets.append(self._offsets[-1] + self._file.write(line))
        self._file.flush()

    def __getitem__(self, number: int) -> Shard:
        start, end = self._offsets[number], self._offsets[number + 1]
        return Shard(*json.loads(os.pread(self._file.fileno(), end - start, start)))


def read(files: JobFiles, listing: str) -> Iterator[Shard]:
    """Yield the shards of a job's stored list, given its digest."""
    return (Shard(*json.loads(line)) for line in _lines(files, listing))


def _lines(files: JobFiles, listing: str, parent: Path | None = None) -> Iterator[bytes]:
    key = listing_key(files, listing)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        files.store.download(key, packed := Path(folder, "list.gz"))
        if digest_of(packed) != listing:
            raise KineticError(f"{files.store.uri}/{key} is damaged; clear the task.")
        with gzip.open(packed) as lines:
            yield from lines
