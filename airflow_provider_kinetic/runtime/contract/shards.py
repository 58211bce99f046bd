"""What is stored of a job with ``Shards``: their list, each one's outcome, and its workers."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple

from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.protocol import Failure, Timestamp
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, cache_prefix

MAX_SHARDS = 1_000_000
# The file in the outputs that has a line for each shard. Parquet's readers skip names like it.
INDEX_NAME = "_index.jsonl"
# The exit code of a worker that has not failed, and that another must replace.
REPLACE_ME = 75


class Shard(NamedTuple):
    """A line of the job's list of shards."""

    # A file's path in its folder, or an item's position in its list.
    name: str
    # The same for any two shards that the function cannot tell apart.
    key: str
    size: int = 0
    # The only version of the file to accept, as its store names it. Empty for any.
    version: str = ""
    generation: str = ""


@dataclass(frozen=True, kw_only=True)
class ShardResult(Document):
    """What the function made of one shard."""

    value: Any = None
    failure: Failure | None = None
    # The folder with its files: a key of the store, in the cache a URI, or '' if they are in place.
    folder: str = ""
    # Each file's size and, in the cache, its version.
    sizes: dict[str, int] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    # The job and attempt that called the function.
    job_id: str
    attempt: int


@dataclass(frozen=True, kw_only=True)
class Voucher(Document):
    """Says that the inputs of a job's attempts did not change, so its shards may be reused."""

    last_attempt: int
    began_at: Timestamp
    # The digest of each DAG file that counts as a whole, by its path.
    modules: dict[str, str]


def voucher_key(cache_key: str, job_id: str) -> str:
    return f"{cache_prefix(cache_key)}/jobs/{job_id}.json"


def listings_prefix(files: JobFiles) -> str:
    return f"{files.provenance_prefix}/shards"


def listing_key(files: JobFiles, digest: str) -> str:
    return f"{listings_prefix(files)}/{digest}.jsonl.gz"


@dataclass(frozen=True, kw_only=True)
class WorkerState(Document):
    """One worker's heartbeat. A time of 0 means unset."""

    started_at: Timestamp
    saved_at: Timestamp
    # When the function first called ``map``, and whether it is in that call.
    ready_at: Timestamp = 0.0
    is_mapping: bool = False
    has_ended: bool = False
    # The shards that it has finished. ``done`` includes ``reused``.
    done: int = 0
    reused: int = 0
    failed: int = 0
    # The time of their calls, divided by the number of processes.
    busy_seconds: float = 0.0


def workers_prefix(files: JobFiles, attempt: int) -> str:
    return files.attempt_key(attempt, "workers")


def worker_key(files: JobFiles, attempt: int, number: int) -> str:
    return f"{workers_prefix(files, attempt)}/{number}.json"


def worker_numbers(files: JobFiles, attempt: int) -> list[int]:
    """Return the workers that have reached the store. A replacement has a new number."""
    keys = files.store.list(workers_prefix(files, attempt))
    names = (key.rpartition("/")[2].removesuffix(".json") for key in keys)
    return sorted(int(name) for name in names if name.isdecimal() and len(name) <= 6)


@dataclass(frozen=True, kw_only=True)
class Progress(Document):
    """How many of a job's shards are finished. The last worker stores the exact counts."""

    total: int
    # Includes ``reused``.
    done: int = 0
    reused: int = 0
    failed: int = 0
    # How many workers are taking shards, and how many shards they finish in a second.
    workers: int = 0
    rate: float = 0.0

    @property
    def seconds_left(self) -> float | None:
        left = self.total - self.done - self.failed
        return left / self.rate if self.rate and left > 0 else None

    def __str__(self) -> str:
        text = f"Shards: {self.done:,} of {self.total:,} done"
        text += f" ({self.reused:,} reused), {self.failed:,} failed"
        if (seconds := self.seconds_left) is None:
            return text
        rate = (
            f"{self.rate:,.1f} a second" if self.rate >= 1 else f"{self.rate * 3600:,.0f} an hour"
        )
        left = timedelta(seconds=round(min(seconds, 10**9)))
        return f"{text}; {self.workers} worker(s) do {rate}, so about {left} is left"


def progress_key(files: JobFiles, attempt: int) -> str:
    return files.attempt_key(attempt, "progress.json")


def index_line(name: str, value: Any, error: str | None, files: Iterable[str]) -> str:
    fields = {"name": name, "value": value, "error": error, "files": sorted(files)}
    return json.dumps(fields, ensure_ascii=False) + "\n"


@dataclass(frozen=True, kw_only=True)
class Order(Document):
    """What a runner sends a process for each shard. An empty line says that none is left."""

    number: int
    # The path of its file, or '' for an item of a list.
    file: str
    out: str


@dataclass(frozen=True, kw_only=True)
class Reply(Document):
    """A process's answer to an ``Order``."""

    value: Any = None
    failure: Failure | None = None
