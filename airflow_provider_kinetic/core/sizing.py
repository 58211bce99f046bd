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
    learned, known = Sizing.of(record), _read(files, record.owner)
    if known is None or replace(known, job_id=learned.job_id, saved_at=learned.saved_at) != learned:
        files.store.write(_key(record.owner), learned.to_json())


def recall(
    files: JobFiles,
    attempt: int,
    owner: dict[str, str],
    sizes: list[str],
    choices: list[str],
    log: LogFn,
) -> tuple[int, list[int]]:
    """Return the memory step to start at, and the choices that an earlier try or run outgrew."""
    step, outgrown = 0, list[int]()
    if not (sizes or choices):
        return step, outgrown
    earlier = files.record(attempt - 1) if attempt > 1 else None
    if (known := Sizing.of(earlier) if earlier else _read(files, owner)) is None:
        return step, outgrown
    source = "an earlier try" if earlier else f"an earlier run, {known.job_id},"
    if known.memory_sizes == sizes and 0 < known.memory_step < len(sizes):
        step = known.memory_step
        log(f"Starting with memory={sizes[step]}, as {source} ran out with less")
    names = [name for index, name in enumerate(choices) if index in known.outgrown]
    if known.choices == choices and 0 < len(names) < len(choices):
        outgrown = known.outgrown
        log(f"Leaving out {', '.join(names)}, as {source} needed more device memory")
    return step, outgrown


def _read(files: JobFiles, owner: dict[str, str]) -> Sizing | None:
    known = read_or_none(files.store, Sizing, _key(owner))
    if known and known.saved_at > time.time() - REMEMBERED_SECONDS:
        return known
    return None


def _key(owner: dict[str, str]) -> str:
    return task_key(task_digest(owner), "sizing.json")
