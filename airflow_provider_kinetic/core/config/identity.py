"""Deterministic job ids, which ensure that a task instance owns one job at a time."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from airflow_provider_kinetic.exceptions import ConfigurationError

JOB_ID = r"job-[0-9a-f]{1,64}"


def digest(*parts: object) -> str:
    """Return the SHA-256 hex digest of the arguments as JSON."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def no_such_job(job_id: str, store_uri: str) -> ConfigurationError:
    return ConfigurationError(
        f"There is no job {job_id[:80]!r} in {store_uri}; check the connection, and see the "
        "ids with: airflow kinetic jobs list --all"
    )


def task_fields(owner: Mapping[str, str]) -> list[str | None]:
    """Return the parts of a job's owner that are the same in every run of its task."""
    return [owner.get(name) for name in ("dag_id", "task_id", "map_index", "script", "function")]


def task_digest(owner: Mapping[str, str]) -> str:
    return digest(*task_fields(owner))[:32]


@dataclass(frozen=True, kw_only=True)
class Identity:
    """Identifies the task instance or script call that a job belongs to."""

    # A hash that is the same for every try of one task instance, and unique to it.
    slot: str
    # The task instance's slot before its finished DAG run was cleared, if known.
    former_slot: str | None = None
    # The task's max_tries, which stays the same across retries and rises when the task is cleared.
    generation: int = 0
    try_number: int = 1
    # Names of the job's owner, such as dag_id, task_id and run_id.
    owner: dict[str, str] = field(default_factory=dict)

    def job_id(self, retired: int = 0) -> str:
        """Return the job id, skipping the first ``retired`` ids of this generation."""
        return f"job-{digest(self.slot, self.generation, retired)[:16]}"


# The label on the nodes of a pool that was created for one DAG run.
RUN_LABEL = "kinetic/run"


def run_digest(dag_id: str, run_id: str) -> str:
    """Return the value of ``RUN_LABEL`` for a DAG run."""
    return digest(dag_id, run_id)[:8]
