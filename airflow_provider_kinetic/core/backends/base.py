"""What the life cycle asks of a place that runs jobs."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.env_vars import JobVariables
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.images.recipe import Recipe
from airflow_provider_kinetic.exceptions import CapacityTimeout
from airflow_provider_kinetic.runtime.contract.protocol import (
    Failure,
    JobRecord,
    Launch,
)
from airflow_provider_kinetic.runtime.contract.retry import REQUEST_POLICY, Unavailable


@dataclass(frozen=True)
class Mount:
    """A pod's volume: a folder of a bucket or, with no bucket, an empty one to copy into."""

    path: str
    bucket: str | None = None
    folder: str = ""


@dataclass(frozen=True, kw_only=True)
class Submission:
    record: JobRecord
    launch: Launch
    image: str
    options: JobOptions
    profile: ConnectionConfig
    variables: JobVariables
    mounts: Sequence[Mount] = ()
    # For an image that must be built, unless it has been.
    recipe: Recipe | None = None

    @property
    def is_group(self) -> bool:
        return self.record.hosts > 1 or self.options.backend == "pathways"


class QuotaInUse(Unavailable):
    """Other jobs have used up a quota on the objects that an attempt needs."""

    def timeout_error(self, record: JobRecord) -> CapacityTimeout | None:
        """Return the error to raise if the attempt has waited long enough for the quota."""
        limit = min(record.capacity_timeout, REQUEST_POLICY.outage_timeout)
        if time.time() < record.submitted_at + limit:
            return None
        return CapacityTimeout(f"The job did not start within {limit:g} s. {self} Raise the quota.")


class Phase(Enum):
    WAITING = auto()
    RUNNING = auto()
    ENDED = auto()
    # The backend cannot be reached, which says nothing of the job.
    UNKNOWN = auto()


@dataclass(frozen=True)
class Status:
    """An attempt has ended once it has succeeded, can no longer do so, or is gone."""

    phase: Phase
    reason: str = ""
    # What the backend saw go wrong. It counts only where the store holds no result.
    failure: Failure | None = None
    # Whether a host's own error is a better explanation.
    is_guess: bool = False
    # Whether enough of the attempt is left for ``restart``.
    can_restart: bool = False
    # Whether a runner's output can still be read to its end.
    has_log: bool = False
    # When a wait began afresh, as a queue may make a job wait that has already run.
    since: float = 0.0
    # When its last host got a node.
    placed_at: float = 0.0


class Backend(Protocol):
    async def submit(self, submission: Submission) -> None:
        """Start an attempt. Doing so for one that exists changes nothing."""

    async def release(self, record: JobRecord) -> None:
        """Let an attempt start that was held back for the build in its record."""

    async def restart(self, record: JobRecord) -> None:
        """Replace the attempt before this one, if it is still there, with a copy."""

    def watch(self, record: JobRecord) -> AsyncGenerator[Status]:
        """Yield the attempt's status now and at each change, up to its end."""

    def logs(self, record: JobRecord, host: int) -> AsyncGenerator[bytes]:
        """Yield whole lines of a runner's output as they come. Some may repeat or be missing."""

    async def cancel(self, record: JobRecord) -> None:
        """Stop the attempt if it runs, and remove all of it that is not in the store."""

    async def cancel_all(self, job_id: str) -> None:
        """Stop whichever attempts of a job there are, for when the store cannot say."""

    async def find(self, slot: str | None) -> set[str]:
        """Return the ids of the jobs, in one slot or in all, of which anything is left."""

    async def holds(self, record: JobRecord) -> bool:
        """Say whether the attempt is here, or the one from which it is to be restarted."""

    async def fingerprint(self) -> str:
        """Return what tells this place from any other that is described in the same words."""

    async def output_uri(self, job_id: str) -> str | None:
        """Return a job's output location as it was submitted, which no job can rewrite."""

    async def check(self) -> dict[str, str]:
        """Return each thing that the backend needs, with what is wrong with it or else ''."""
