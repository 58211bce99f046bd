"""How the tab and the sweeper find a task's job."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Annotated, Any

from airflow_provider_kinetic.core.config.connection import PLACE
from airflow_provider_kinetic.runtime.contract.documents import Document

POINTER_KEY = "_kinetic_job"


def _read_overrides(given: dict[str, Any]) -> dict[str, str | None]:
    # An edited XCom must not override any other field of the connection.
    return {name: given.get(name) for name in PLACE}


@dataclass(frozen=True, kw_only=True)
class JobPointer(Document):
    """The XCom that says which job a task has and at which connection.

    Users can edit an XCom, so it holds no address and no credentials.
    """

    job_id: str
    conn_id: str
    overrides: Annotated[dict[str, str | None], _read_overrides]
    # The task's max_tries when it claimed the job. A clear raises that, and a retry does not.
    generation: int | None = None
    # Which pass of a loop the task is, if it is in one.
    region: str | None = None

    @classmethod
    def from_xcom(cls, saved: object) -> JobPointer:
        return cls.from_json(saved if isinstance(saved, str) else json.dumps(saved))
