"""The documents in which the worker says what a job was given, and a watcher how it ended."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Annotated

from airflow_provider_kinetic.core.config.identity import JOB_ID
from airflow_provider_kinetic.runtime.contract.documents import Document, matching
from airflow_provider_kinetic.runtime.contract.protocol import (
    JobRecord,
    Result,
    ResumePoint,
    Timestamp,
)
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, read_or_none

# The documents' names in a job's folder of provenance.
SUBMISSION, ENDING = "job.json", "ending.json"

JobId = Annotated[str, matching(JOB_ID)]
Digest = Annotated[str, matching("[0-9a-f]{64}")]


@dataclass(frozen=True, kw_only=True)
class Code:
    """The files that were sent with a job, and the version of the folder that they came from."""

    source_digest: Digest
    bundle_version: str | None = None
    commit: str | None = None
    # The files that were not as the commit has them, or None if that is unknown.
    changed: list[str] | None = None
    # The masked text of a DAG file that an ignore rule held back, or of a notebook's function.
    unsent: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ShardSet:
    """Which of an input's files or items were a job's shards."""

    pattern: str
    count: int
    # The digest of the stored list.
    listing: Digest


@dataclass(frozen=True, kw_only=True)
class InputSource:
    """The path or URI of something that a job was given, and the jobs that wrote its files."""

    source: str
    # The arguments or volumes that name it.
    names: list[str] = field(default_factory=list)
    made_by: list[JobId] = field(default_factory=list)
    shards: ShardSet | None = None

    @property
    def label(self) -> str:
        return self.names[0] if self.names else self.source


@dataclass(frozen=True, kw_only=True)
class Provenance(Document):
    """What a job was last submitted with. A cache hit has little but its arguments and origin."""

    job_id: JobId
    attempt: int
    slot: str = ""
    owner: dict[str, str]
    submitted_at: Timestamp
    output_uri: str
    hardware: str
    place: str | None = None
    # As the worker asked for them. The job's pins say what it got.
    image: str | None = None
    python: str | None = None
    # The function's name, or else the command's masked words.
    function: str | None = None
    command: list[str] = field(default_factory=list)
    # A masked text for each leaf of the arguments. It is for people, and no job is given it.
    arguments: dict[str, str] = field(default_factory=dict)
    call_digest: Digest | None = None
    code: Code | None = None
    # The other code of earlier tries, whose commits the job went on from.
    earlier_code: list[Code] = field(default_factory=list)
    inputs: list[InputSource] = field(default_factory=list)
    resumed_from: ResumePoint | None = None
    rerun_of: JobId | None = None
    cached_from: JobId | None = None

    @classmethod
    def of_record(cls, record: JobRecord) -> Provenance:
        """Return as much as a record says, which is all that an earlier release has stored."""
        return cls(
            job_id=record.job_id,
            attempt=record.attempt,
            slot=record.slot,
            owner=record.owner,
            submitted_at=record.first_submitted_at,
            output_uri=record.output_uri,
            hardware=hardware_of(record),
            place=record.place,
            inputs=[InputSource(source=each, made_by=named_in(each)) for each in record.inputs],
            resumed_from=record.resumed_from,
            cached_from=record.origin.job_id if record.origin else None,
        )

    def for_rerun(self, record: JobRecord) -> Provenance:
        """Return the provenance of a new job that runs this one again."""
        return replace(
            self,
            job_id=record.job_id,
            attempt=record.attempt,
            slot=record.slot,
            owner=record.owner,
            submitted_at=record.submitted_at,
            output_uri=record.output_uri,
            hardware=hardware_of(record),
            place=record.place,
            earlier_code=[],
            rerun_of=self.job_id,
        )


@dataclass(frozen=True, kw_only=True)
class Ending(Document):
    """How a job's last attempt ended, and on what. A retry of a failed job outdates it."""

    attempt: int
    # "success", "failed" or "stopped".
    state: str
    ended_at: Timestamp
    # As the task spells it.
    accelerator: str
    memory: str | None = None
    hardware: str

    @classmethod
    def of(cls, record: JobRecord, outcome: Result, state: str) -> Ending:
        return cls(
            attempt=record.attempt,
            state=state,
            ended_at=outcome.hosts_ended_at or outcome.ended_at,
            accelerator=record.choice_name,
            memory=record.memory,
            hardware=hardware_of(record),
        )


def named_in(place: str) -> list[str]:
    """Return the job in whose own folder of a store a path or URI is, if it is in one."""
    return re.findall(r"/(?:outputs|jobs)/(job-[0-9a-f]{16})(?=/|$)", place)[-1:]


def hardware_of(record: JobRecord) -> str:
    """Return the hardware that an attempt had, as in "gpu-l4, 2 hosts, spot"."""
    is_rehearsal = record.device == "cpu" and not record.accelerator.startswith("cpu")
    parts = (
        f"cpu, rehearsing {record.accelerator}" if is_rehearsal else record.accelerator,
        f"{record.hosts} {'workers' if record.shards else 'hosts'}" if record.hosts > 1 else None,
        "spot" if record.is_spot and record.chips else None,
        record.memory,
    )
    return ", ".join(filter(None, parts))


def uri_of(files: JobFiles) -> str:
    return f"{files.store.uri}/{files.provenance_prefix}/{SUBMISSION}"


def read(files: JobFiles) -> Provenance | None:
    return files.read(Provenance, f"{files.provenance_prefix}/{SUBMISSION}")


def write(files: JobFiles, provenance: Provenance) -> None:
    files.store.write(f"{files.provenance_prefix}/{SUBMISSION}", provenance.to_json())


def write_if_missing(files: JobFiles, record: JobRecord) -> None:
    """Give a job that an earlier release has submitted as much provenance as its record has."""
    key = f"{files.provenance_prefix}/{SUBMISSION}"
    if not files.store.exists(key):
        files.store.create(key, Provenance.of_record(record).to_json())


def read_ending(files: JobFiles) -> Ending | None:
    return read_or_none(files.store, Ending, f"{files.provenance_prefix}/{ENDING}")


def write_ending(files: JobFiles, ending: Ending) -> None:
    files.store.write(f"{files.provenance_prefix}/{ENDING}", ending.to_json())
