"""Which files an ended job has left, and where they are."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass

from rich.filesize import decimal

from airflow_provider_kinetic.core.monitor import last_commit
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.store import ObjectInfo, Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.outputs.output_location import Publication
from airflow_provider_kinetic.runtime.stores import Stores

# Seconds by which the clocks of two stores may differ.
_CLOCK_SKEW = 2.0


@dataclass(frozen=True)
class JobOutputs:
    """A job's own files, in a location that other jobs may write to as well."""

    store: Store
    # The sizes of the files that the job put there, or None if the whole location is the job's.
    published: dict[str, int] | None = None
    # A file that is newer than this was replaced after the job had ended.
    ended_at: float = math.inf

    def list(self, limit: int | None = None) -> dict[str, int]:
        """Return the name and size of each file, up to a limit."""
        sizes = self.store.list("", limit) if self.published is None else self.published
        return dict(sorted(sizes.items())[:limit])

    def find(self, name: str) -> ObjectInfo | None:
        """Return a file of the job's, or None if it has none of that name or it was replaced."""
        is_plain = "\0" not in name and not {"", ".", ".."}.intersection(name.split("/"))
        if not is_plain or (self.published is not None and name not in self.published):
            return None
        with suppress(OSError):  # The name may be too long for a path.
            found = self.store.describe(name)
            if found and found.created_at <= self.ended_at + _CLOCK_SKEW:
                return found
        return None


def size_text(size: int) -> str:
    """Format bytes. They are rounded first, so that 999,970 is 1.0 MB and not 1,000.0 kB."""
    return decimal(int(float(f"{size:.4g}")))


def is_default_location(files: JobFiles, record: JobRecord) -> bool:
    """Return whether the outputs are in the job's own folder of the store."""
    return record.output_uri == _producer(files, record).default_output_uri


def of_job(files: JobFiles, record: JobRecord, stores: Stores) -> JobOutputs:
    """Return the outputs of a job's last attempt, or else the copy of its last commit.

    The record's location is opened, so the caller must have reason to trust it.
    """
    location = stores.open(record.output_uri)
    outputs = JobOutputs(location)
    if not is_default_location(files, record):
        outputs = _published(_producer(files, record), location)
    export = last_commit.exported(files, record)
    own_copy = f"{files.store.uri}/{files.commit_copy_prefix(record.attempt)}"
    if export and export.uri == own_copy and not outputs.list(1):
        return JobOutputs(stores.open(own_copy))
    return outputs


def _producer(files: JobFiles, record: JobRecord) -> JobFiles:
    """Return the files of the job that wrote the outputs, which for a cache hit is another."""
    return JobFiles(files.store, record.origin.job_id) if record.origin else files


def _published(files: JobFiles, location: Store) -> JobOutputs:
    sizes: dict[str, int] = {}
    last_attempt = 0
    for key in files.store.list(files.published_prefix):
        with suppress(UnreadableDocument):
            publication = files.read(Publication, key)
            if publication and publication.uri == location.uri:
                if publication.attempt > last_attempt:  # It withdrew the files of earlier ones.
                    sizes, last_attempt = {}, publication.attempt
                if publication.attempt == last_attempt:
                    sizes |= {name: upload.size for name, upload in publication.files.items()}
                    sizes |= publication.replaced
    # A failed attempt's last commit is copied after its outcome is stored.
    ends = (files.outcome_key(last_attempt), files.export_key(last_attempt))
    times = [info.created_at for info in map(files.store.describe, ends) if info]
    return JobOutputs(location, sizes, max(times, default=math.inf))
