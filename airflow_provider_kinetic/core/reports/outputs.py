"""Which files an ended job has left, and where they are."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from rich.filesize import decimal

from airflow_provider_kinetic.core.monitor import last_commit
from airflow_provider_kinetic.core.submit import stored_submission
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.store import CLOCK_SKEW, ObjectInfo, Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.outputs.output_location import Publication, publications_to
from airflow_provider_kinetic.runtime.shards import shard_list
from airflow_provider_kinetic.runtime.shards.heartbeat import Liveness
from airflow_provider_kinetic.runtime.shards.ledger import Ledger
from airflow_provider_kinetic.runtime.stores import Stores

_MAX_SCANNED = 2000


@dataclass(frozen=True)
class JobOutputs:
    """A job's own files, in a location that other jobs may write to as well."""

    store: Store
    # The sizes of the files that the job put there, or None if the whole location is the job's.
    # It also has the folders, whose names end with a slash.
    published: dict[str, int] | None = None
    # A file that is newer than this was replaced after the job had ended.
    ended_at: float = math.inf
    # Yields the files of the job's shards, which may be too many for ``published``.
    of_shards: Callable[[], Iterable[tuple[str, int]]] = tuple

    def scan(self) -> Iterator[tuple[str, int]]:
        """Yield the name and size of each file, without holding all the names."""
        if self.published is None:
            sizes: Iterable[tuple[str, int]] = ((i.key, i.size) for i in self.store.scan(""))
        else:
            others = (each for each in self.of_shards() if each[0] not in (self.published or ()))
            sizes = itertools.chain(self.published.items(), others)
        return ((name, size) for name, size in sizes if not name.endswith("/"))

    def with_shards(self, limit: int | None = None) -> JobOutputs:
        """Return the outputs with their shards' files in ``published``, up to a limit."""
        if self.published is None or not (sizes := dict(itertools.islice(self.of_shards(), limit))):
            return self
        return JobOutputs(self.store, sizes | self.published, self.ended_at)

    def list(self, limit: int | None = None) -> dict[str, int]:
        """Return the name and size of each file, up to a limit."""
        if (sizes := self.with_shards(limit).published) is None:
            sizes = self.store.list("", limit)
        return dict(sorted(without_folders(sizes).items())[:limit])

    def replaced(self) -> set[str]:
        """Return files that have been replaced. In a huge location, only ``find`` knows all."""
        if not self.published or self.ended_at == math.inf:
            return set()
        present = itertools.islice(self.store.scan(""), _MAX_SCANNED)
        others = {each.key for each in present if not self._is_as_left(each)}
        return others & without_folders(self.published).keys()

    def find(self, name: str) -> ObjectInfo | None:
        """Return a file of the job's, or None if it has none of that name or it was replaced."""
        return self.describe(name) if self.published is None or name in self.published else None

    def describe(self, name: str) -> ObjectInfo | None:
        """Return a file that ``scan`` has named, or None if it is gone or was replaced."""
        if not is_plain(name):
            return None
        with suppress(OSError):  # The name may be too long for a path.
            found = self.store.describe(name)
            if found and self._is_as_left(found):
                return found
        return None

    def key_of(self, name: str) -> str:
        """Return where the store has a file."""
        return name

    def is_intact(self, found: ObjectInfo, sha256: str) -> bool:
        """Return whether what has just been read, with that digest, was the file as found."""
        now = found if self.published is None else self.find(found.key)
        return now is not None and now.version == found.version

    def _is_as_left(self, found: ObjectInfo) -> bool:
        # The time is not enough: a file that is being overwritten is empty before it is newer.
        size = (self.published or {}).get(found.key, found.size)
        return found.size == size and found.created_at <= self.ended_at + CLOCK_SKEW


def is_plain(name: str) -> bool:
    """Return whether a name is a path that stays inside its folder."""
    return "\0" not in name and not {"", ".", ".."}.intersection(name.split("/"))


def without_folders(sizes: dict[str, int]) -> dict[str, int]:
    """Return a listing without the objects that stand for a bucket's empty folders."""
    return {name: size for name, size in sizes.items() if not name.endswith("/")}


def size_text(size: int) -> str:
    """Format bytes. They are rounded first, so that 999,970 is 1.0 MB and not 1,000.0 kB."""
    return decimal(int(float(f"{size:.4g}")))


def is_default_location(files: JobFiles, record: JobRecord) -> bool:
    """Return whether the outputs are in the job's own folder of the store."""
    return record.output_uri == _producer(files, record).default_output_uri


def of_job(files: JobFiles, record: JobRecord, stores: Stores) -> JobOutputs:
    """Return the outputs of a job's last attempt, or else its files that could not go there.

    The record's location is opened, so the caller must have reason to trust it.
    """
    location = stores.open(record.output_uri)
    outputs = JobOutputs(location)
    if not is_default_location(files, record):
        outputs = _published(_producer(files, record), location)
        if record.shards:
            outputs = replace(outputs, of_shards=functools.partial(_of_shards, files, record))
    return outputs if outputs.list(_MAX_SCANNED) else set_aside(files, record, stores) or outputs


def set_aside(files: JobFiles, record: JobRecord, stores: Stores) -> JobOutputs | None:
    """Return the files that an unsuccessful attempt has in the job's own folder, if any."""
    kept = files.final_files_prefix(record.attempt, 0)
    # With several hosts, each has a folder of its own.
    kept = kept if record.hosts == 1 and not record.shards else kept.rpartition("/")[0]
    if files.store.list(kept, 1):
        return JobOutputs(stores.open(f"{files.store.uri}/{kept}"))
    return commit_set_aside(files, record, stores)


def commit_set_aside(files: JobFiles, record: JobRecord, stores: Stores) -> JobOutputs | None:
    """Return the copy of an unsuccessful job's last commit in its own folder, if there is one."""
    export = last_commit.exported(files, record)
    folders = files.commit_copy_prefix(record.attempt), files.removed_prefix(record.attempt)
    is_own = export and export.uri in (f"{files.store.uri}/{folder}" for folder in folders)
    # A later attempt's success deletes the commits.
    if export and is_own and (copy := stores.open(export.uri)).list("", 1):
        return JobOutputs(copy)
    return None


def describe_unfinished(files: JobFiles, record: JobRecord, own: JobOutputs) -> str:
    """Return a sentence that says what some files of a job that did not succeed are."""
    export = last_commit.exported(files, record)
    publisher = files.store.read(files.attempt_key(record.attempt, "publisher"))
    is_set_aside = own.store.uri != record.output_uri
    if record.shards and not is_set_aside:
        return "These are the files of the shards that it finished."
    as_left = "These are the files as the job left them, so one may be half-written."
    if export is None or export.uri != own.store.uri:
        return as_left
    if export.damaged:
        return f"{export}."
    if is_set_aside or publisher == b"watcher":
        return f"This is the job's last commit, number {export.number}."
    return f"{as_left} Those of its last commit, number {export.number}, are unchanged."


def folders(files: JobFiles, record: JobRecord) -> set[str]:
    """Return the folders that the job saved, which include those with no files."""
    publications = _last_publications(_producer(files, record), record.output_uri)
    return {folder for each in publications for folder in each.folders}


def _producer(files: JobFiles, record: JobRecord) -> JobFiles:
    """Return the files of the job that wrote the outputs, which for a cache hit is another."""
    return JobFiles(files.store, record.origin.job_id) if record.origin else files


def _published(files: JobFiles, location: Store) -> JobOutputs:
    sizes: dict[str, int] = {}
    attempt = 0
    for each in _last_publications(files, location.uri):
        sizes |= {name: upload.size for name, upload in each.files.items()} | each.replaced
        sizes |= {f"{folder}/": 0 for folder in each.folders}
        attempt = each.attempt
    # A failed attempt's last commit is copied after its outcome is stored.
    ends = (files.outcome_key(attempt), files.export_key(attempt))
    times = [info.created_at for info in map(files.store.describe, ends) if info]
    return JobOutputs(location, sizes, max(times, default=math.inf))


def _of_shards(files: JobFiles, record: JobRecord) -> Iterator[tuple[str, int]]:
    """Yield the files of each shard that is done. No publication lists them."""
    stored = stored_submission.read(files)
    if not (stored and (plan := stored.launch.shards)):
        raise KineticError(f"The list of shards of {files.job_id} is gone from the store.")
    ledger = Ledger(files, record.attempt, 0, record.shards, lambda _: Liveness.ENDED)
    shards = enumerate(shard_list.read(files, plan.listing))
    for number, result in ledger.so_far():
        folder = next(shard.name for position, shard in shards if position == number)
        yield from ((f"{folder}/{name}", size) for name, size in result.sizes.items())


def _last_publications(files: JobFiles, uri: str) -> list[Publication]:
    """Return those of the last attempt that has any. It withdrew the files of earlier ones."""
    found = publications_to(uri, files, lambda _: None).values()
    last = max((each.attempt for each in found), default=0)
    return [each for each in found if each.attempt == last]
