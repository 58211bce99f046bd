"""Remembers the memory that a task turned out to need, so that its next run starts with it."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace

from airflow_provider_kinetic.core.config.identity import task_digest
from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, read_or_none, task_key

# After this long the task starts small again, as it may have come to need less.
REMEMBERED_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True, kw_only=True)
class Sizing(Document):
    """The memory size and the accelerator with which a task succeeded, after outgrowing others."""

    # The task's lists at that time. The rest holds only while they stay the same.
    memory_sizes: list[str]
    choices: list[str]
    memory_step: int
    outgrown: list[int]
    job_id: str
    saved_at: float

    @classmethod
    def of(cls, record: JobRecord) -> Sizing:
        return cls(
            memory_sizes=record.memory_sizes,
            choices=[choice.name for choice in record.choices],
            memory_step=record.memory_step,
            outgrown=record.outgrown,
            job_id=record.job_id,
            saved_at=time.time(),
        )


def remember(files: JobFiles, record: JobRecord) -> None:
    """Save what a job that succeeded has learned, if it ran out of memory on the way."""
    if not (record.memory_step or record.outgrown):
        return
    learned, known = Sizing.of(record), _read(files, record)
    if known is None or replace(known, job_id=learned.job_id, saved_at=learned.saved_at) != learned:
        files.store.write(_key(record), learned.to_json())


def recall(files: JobFiles, record: JobRecord, log: LogFn) -> JobRecord:
    """Return a new attempt's record, past the sizes that an earlier try or run found too small."""
    if not (record.memory_sizes or record.choices):
        return record
    earlier = files.record(record.attempt - 1) if record.attempt > 1 else None
    known, fresh = Sizing.of(earlier) if earlier else _read(files, record), Sizing.of(record)
    if known is None:
        return record
    source = "an earlier try" if earlier else f"an earlier run, {known.job_id},"
    if known.memory_sizes == fresh.memory_sizes and 0 < known.memory_step < len(fresh.memory_sizes):
        record = replace(record, memory_step=known.memory_step)
        log(f"Starting with memory={record.memory}, as {source} ran out with less")
    left = [index for index in range(len(fresh.choices)) if index not in known.outgrown]
    if known.choices == fresh.choices and known.outgrown and left:
        record = replace(record, outgrown=known.outgrown).on_choice(left[0])
        names = ", ".join(name for i, name in enumerate(fresh.choices) if i in known.outgrown)
        log(f"Leaving out {names}, as {source} needed more device memory")
    return record


def _read(files: JobFiles, record: JobRecord) -> Sizing | None:
    known = read_or_none(files.store, Sizing, _key(record))
    if known and known.saved_at > time.time() - REMEMBERED_SECONDS:
        return known
    return None


def _key(record: JobRecord) -> str:
    return task_key(task_digest(record.owner), "sizing.json")
