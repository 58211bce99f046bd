"""The versioned documents that Airflow and a job exchange. All are JSON."""

from __future__ import annotations

import dataclasses
import math
import re
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, Self

from airflow_provider_kinetic import exceptions
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.curves import Point, to_json_number
from airflow_provider_kinetic.runtime.contract.documents import Document

ATTEMPT_VARIABLE = "KINETIC_ATTEMPT"
HOST_INDEX_VARIABLE = "KINETIC_HOST_INDEX"
HOST_COUNT_VARIABLE = "KINETIC_HOST_COUNT"
GROUP_VARIABLE = "KINETIC_GROUP"
VIRTUAL_DEVICES_VARIABLE = "KINETIC_VIRTUAL_DEVICES"
SCRATCH_VARIABLE = "KINETIC_SCRATCH_DIR"
OUTPUT_URI_VARIABLE = "KINETIC_OUTPUT_DIR"


def _read_timestamp(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{value} is no time")
    return float(value)


def _read_slot(value: str) -> str:
    if not re.fullmatch(r"[\w-]+", value):  # It becomes a part of paths and selectors.
        raise ValueError("its slot is no name")
    return value


def _read_stages(times: dict[str, Any]) -> dict[Stage, float]:
    # A later release may add stages.
    return {stage: _read_timestamp(times[stage]) for stage in Stage if stage in times}


# Seconds since the epoch.
Timestamp = Annotated[float, _read_timestamp]


class Cause(StrEnum):
    """Why an attempt failed. The values are stored."""

    REMOTE = "remote"
    MEMORY = "memory"
    PREEMPTED = "preempted"
    CAPACITY = "capacity"
    ENVIRONMENT = "environment"
    PACKAGING = "packaging"
    CONFIGURATION = "configuration"
    TIMEOUT = "timeout"
    STOPPED = "stopped"
    LOST = "lost"


_ERROR_TYPES: dict[Cause, type[exceptions.KineticError]] = {
    Cause.REMOTE: exceptions.RemoteError,
    Cause.MEMORY: exceptions.OutOfMemory,
    Cause.PREEMPTED: exceptions.Preempted,
    Cause.CAPACITY: exceptions.CapacityTimeout,
    Cause.ENVIRONMENT: exceptions.EnvironmentSetupError,
    Cause.PACKAGING: exceptions.PackagingError,
    Cause.CONFIGURATION: exceptions.ConfigurationError,
}


@dataclass(frozen=True)
class Failure:
    cause: Cause
    message: str
    traceback: str = ""
    retryable: bool = True
    # What the function raised and its bases, each as "module:name".
    types: tuple[str, ...] = ()

    @classmethod
    def of(cls, error: exceptions.KineticError) -> Failure:
        causes = (cause for cause, kind in _ERROR_TYPES.items() if isinstance(error, kind))
        return cls(next(causes, Cause.LOST), str(error), retryable=error.retryable)

    @classmethod
    def out_of_memory(cls, limit: str | None) -> Failure:
        used = limit or "all the memory of its machine"
        return cls(
            Cause.MEMORY,
            f"The job used up {used} and was killed; raise memory= or use smaller batches.",
        )

    @classmethod
    def disk_full(cls, folder: object) -> Failure:
        return cls(
            Cause.LOST,
            f"The disk that holds {folder} is full; free some space or, on a cluster, raise disk=.",
        )

    def to_error(self) -> exceptions.KineticError:
        kind = _ERROR_TYPES.get(self.cause, exceptions.KineticError)
        error = kind(f"{self.message}\n\n{self.traceback}".rstrip())
        error.retryable = self.retryable
        return error


TIMED_OUT = Failure(Cause.TIMEOUT, "The job ran past the task's execution_timeout and was stopped.")


@dataclass(frozen=True, kw_only=True)
class Result(Document):
    """How one host ended or, once a watcher has settled it, a whole attempt."""

    value: Any = None
    failure: Failure | None = None
    ended_at: float = 0.0

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        result = super().from_dict(fields)
        if "failure" not in fields:  # Or any other document would read as a success.
            raise KeyError("failure")
        return result


@dataclass(frozen=True, kw_only=True)
class Location:
    """Where an attempt runs, in the words of the connection that submitted it."""

    target: str
    namespace: str = "default"
    kubernetes_conn_id: str | None = None
    project: str | None = None
    zone: str | None = None
    cluster: str | None = None
    # Tells apart two clusters, or two machines, that connections describe in the same words.
    fingerprint: str = ""


@dataclass(frozen=True, kw_only=True)
class JobRecord(Document):
    """One attempt at a job, as the worker submitted it. It holds no secret."""

    job_id: str
    attempt: int
    slot: Annotated[str, _read_slot]
    accelerator: str
    hosts: int
    output_uri: str
    submitted_at: Timestamp
    capacity_timeout: float
    max_preemptions: int
    preemptions: int = 0
    try_number: int = 0
    owner: dict[str, str] = field(default_factory=dict)
    # Where it runs. Clusters and namespaces may share a store, and none sees another's Jobs.
    location: Location | None = None
    # The same in English. Records that have no location have only this.
    place: str | None = None
    # The build of its image, for which the attempt is held back.
    build: str | None = None
    # When the attempt was submitted that this one restarts, however many restarts ago.
    began_at: float | None = None
    # How many chips it holds. A rehearsal holds none.
    chips: int = 0
    # Where its inputs came from, for lineage.
    inputs: list[str] = field(default_factory=list)

    @property
    def first_submitted_at(self) -> float:
        return self.began_at or self.submitted_at

    def restarted(self, at: float) -> JobRecord:
        return dataclasses.replace(
            self,
            attempt=self.attempt + 1,
            preemptions=self.preemptions + 1,
            submitted_at=at,
            build=None,
            began_at=self.first_submitted_at,
        )


class Stage(StrEnum):
    QUEUE = "queue"
    IMAGE = "image"
    INSTALL = "install"
    DATA = "data"
    RUN = "run"
    UPLOAD = "upload"
    OVER = "over"


@dataclass(frozen=True, kw_only=True)
class Activity(Document):
    """When host 0 entered each stage, and its metrics thinned for display."""

    stages: Annotated[dict[Stage, float], _read_stages] = field(default_factory=dict)
    curves: dict[str, list[Point]] = field(default_factory=dict)
    # The step that each metric had reached in the commit from which it began.
    restored: dict[str, int] = field(default_factory=dict)
    saved_at: Timestamp = 0.0

    def to_dict(self) -> dict[str, Any]:
        curves = {
            name: [(step, to_json_number(value)) for step, value in points]
            for name, points in self.curves.items()
        }
        return {"version": self.VERSION, **vars(self), "curves": curves}


@dataclass(frozen=True, kw_only=True)
class Points(Document):
    """A run of metrics at full resolution: under each name, rows of step, value and time."""

    metrics: dict[str, list[tuple[int, float | str, float]]]

    def to_dict(self) -> dict[str, Any]:
        return {"version": self.VERSION, "metrics": self.metrics}  # A deep copy is slow.


@dataclass(frozen=True, kw_only=True)
class SchedulingStatus(Document):
    """What a watcher last saw of an attempt before its runner could speak. 0 is not yet."""

    reason: str = ""
    # When the build of its image ended, if it waited for one.
    built_at: Timestamp = 0.0
    placed_at: Timestamp = 0.0
    running_at: Timestamp = 0.0
    # Until when the worker tries to submit it, if the cluster did not take it at once.
    submitting_until: Timestamp = 0.0


@dataclass(frozen=True, kw_only=True)
class FinalSummary(Document):
    """What the worker leaves for the UI, as only it knows the task's secrets."""

    # As the task's log shows it.
    failure: Failure | None = None
    # Each file's size, or None if they cannot be listed.
    outputs: dict[str, int] | None = None
    has_more_outputs: bool = False


@dataclass(frozen=True, kw_only=True)
class CommitExport(Document):
    """Where the last commit of an attempt that failed can be read under its own names."""

    number: int
    uri: str

    def __str__(self) -> str:
        return f"The job's last commit, number {self.number}, is in {self.uri}"


class Packages(StrEnum):
    """Where the function's packages come from."""

    PRESENT = "present"
    CACHED = "cached"
    INSTALLED = "installed"
    BUNDLED = "bundled"


@dataclass(frozen=True)
class Input:
    # A bucket's, a data set's, or a path that the job can already read.
    uri: str
    # How many objects an uploaded copy must have.
    objects: int | None = None
    # Where it must appear, if it is no argument, and whether that folder is there to fill.
    volume: str | None = None
    is_volume_ready: bool = False


@dataclass(frozen=True, kw_only=True)
class Launch(Document):
    """All that a runner is told. It holds secrets, so it never enters a store."""

    job_id: str
    store: str
    hosts: int
    python: str
    output_uri: str
    call_digest: str
    source_digest: str
    import_roots: list[str]
    inputs: list[Input]
    packages: Packages
    requirements: list[str]
    constraints: list[str]
    requirements_origin: str
    runner_env: dict[str, str] = field(repr=False)
    function_env: dict[str, str] = field(repr=False)
    masked_names: list[str]
    keep_value: bool
    pickles_value: bool = False
    # What each host must be able to use, "gpu" or "tpu", and how many. A rehearsal needs none.
    device: str | None = None
    chips: int = 0
    # Unless the user sets it. With it, JAX fails where it would have fallen back to the CPU.
    jax_platforms: str | None = None
    # Earlier jobs of the same task that may have left files in the output location.
    predecessors: list[str] = field(default_factory=list)
    deadline: float | None


@dataclass(frozen=True, kw_only=True)
class Cursor(Document):
    """The last line of each host that a reader has passed on."""

    lines: list[int]


# It is saved this often even if nothing happens, which dates a runner's sudden death.
HEARTBEAT_INTERVAL = 60.0


def no_such_input(uri: str) -> ConfigurationError:
    return ConfigurationError(f"Data({uri!r}) matches no object; create it or correct the URI.")
