"""Moving one shard's files: its input to the disk, and what the function wrote to the outputs.

The function's files are staged in the job's folder first. Two workers may run the same shard, and
only one's files may reach the outputs.
"""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.shard_names import is_storable
from airflow_provider_kinetic.runtime.contract.shards import Shard, ShardResult
from airflow_provider_kinetic.runtime.contract.store import Meter, ObjectChanged, ObjectInfo, Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.stores.transfer import delete_all, transfer


@dataclass(frozen=True)
class ShardFiles:
    """The transfers of one worker. Each method is safe to retry."""

    files: JobFiles
    outputs: Store
    log: LogFn

    def download(self, source: Store, shard: Shard, path: Path) -> None:
        """Download a shard's file as it was listed, or raise ``ObjectChanged``."""
        listed = ObjectInfo(shard.name, shard.size, 0, shard.version, None, shard.generation)
        try:
            source.download(shard.name, path, Meter(shard.size), listed if shard.version else None)
        except ObjectChanged:
            if (kept := source.find_version(listed)) is None:
                raise
            source.download(shard.name, path, Meter(shard.size), kept)

    def new_folder(self) -> str:
        return f"{self.files.shards_prefix}/staged/{uuid.uuid4().hex}"

    def stage(self, source: Store, sizes: Mapping[str, int], folder: str) -> None:
        self._copy(source, "", self.files.store, f"{folder}/", sizes)

    def publish(self, shard: Shard, result: ShardResult) -> None:
        if result.folder:
            self._copy(
                self.files.store, f"{result.folder}/", self.outputs, f"{shard.name}/", result.sizes
            )

    def discard(self, result: ShardResult) -> None:
        if result.folder:
            with suppress(KineticError):  # They go with the job's commits in any case.
                keys = [f"{result.folder}/{name}" for name in result.sizes]
                delete_all(self.files.store, keys, self.log)

    def _copy(
        self, source: Store, old: str, target: Store, new: str, sizes: Mapping[str, int]
    ) -> None:
        def copy(name: str, meter: Meter) -> None:
            target.copy(new + name, source, old + name, replace=True, meter=meter)

        transfer(copy, sizes, self.log)


def sizes_in(folder: Path) -> dict[str, int]:
    """Return the size of each file in a folder, by its path there. A link counts as its target."""

    def fail(error: OSError) -> None:
        raise error

    sizes = {}
    for parent, _, names in os.walk(folder, onerror=fail, followlinks=True):
        for path in (Path(parent, name) for name in names):
            name = path.relative_to(folder).as_posix()
            if not path.is_file() or not is_storable(name):
                raise OSError(0, "it is no file, or its name is no plain text", ascii(name))
            sizes[name] = path.stat().st_size
    return dict(sorted(sizes.items()))
