"""The XCom through which the UI tab and the sweeper find a task's job."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Annotated, Any

from airflow_provider_kinetic.core.config.connection import LOCATION_FIELDS
from airflow_provider_kinetic.runtime.contract.documents import Document

POINTER_KEY = "_kinetic_job"


def _read_overrides(stored: dict[str, Any]) -> dict[str, str | None]:
    # An edited XCom must not override any other field of the connection.
    return {name: stored.get(name) for name in LOCATION_FIELDS}


@dataclass(frozen=True, kw_only=True)
class JobPointer(Document):
    """A task's job id and connection, stored as an XCom.

    Users can edit an XCom, so it holds no address and no credentials.
    """

    job_id: str
    conn_id: str
    # The task's project, zone, cluster and namespace, each None if the task does not set it.
    overrides: Annotated[dict[str, str | None], _read_overrides]
    # The task's max_tries when it claimed the job. Clearing raises it; a retry does not.
    generation: int | None = None
    # Identifies the iteration, if the task is in a task group's loop.
    region: str | None = None

    @classmethod
    def from_xcom(cls, saved: object) -> JobPointer:
        """Parse an XCom value, which is either a dict or its JSON text."""
        return cls.from_json(saved if isinstance(saved, str) else json.dumps(saved))
