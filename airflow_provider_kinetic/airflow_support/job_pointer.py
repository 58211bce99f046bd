"""How the tab and the sweeper find a task's job."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from airflow_provider_kinetic.core.config.connection import PLACE
from airflow_provider_kinetic.runtime.contract.documents import Document

POINTER_KEY = "_kinetic_job"


@dataclass(frozen=True, kw_only=True)
class JobPointer(Document):
    """It is kept in XCom, which users can edit, so it names no address and no credentials."""

    job_id: str
    conn_id: str
    overrides: dict[str, str | None]
    # The task's max_tries when it claimed the job. A clear raises that, and a retry does not.
    generation: int | None = None
    # Which pass of a loop the task is, if it is in one.
    region: str | None = None

    @classmethod
    def _nested(cls, fields: dict[str, Any]) -> dict[str, Any]:
        generation, region = fields.get("generation"), fields.get("region")
        return {
            "job_id": str(fields["job_id"]),
            "conn_id": str(fields["conn_id"]),
            "overrides": {name: fields["overrides"].get(name) for name in PLACE},
            "generation": None if generation is None else int(generation),
            "region": None if region is None else str(region),
        }

    @classmethod
    def from_xcom(cls, saved: object) -> JobPointer:
        return cls.from_json(saved if isinstance(saved, str) else json.dumps(saved))
