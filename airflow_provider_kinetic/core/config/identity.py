"""Job ids, which make one task instance own one job at a time."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field

JOB_ID = r"job-[0-9a-f]{1,64}"


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


@dataclass(frozen=True, kw_only=True)
class Identity:
    # The same for every try of one task instance, and for no other.
    slot: str
    # The slot that it had before its finished run was cleared, if that is known.
    former_slot: str | None = None
    # The same across retries; it changes when the user asks for a fresh start.
    generation: int = 0
    try_number: int = 1
    owner: dict[str, str] = field(default_factory=dict)

    def job_id(self, retired: int = 0) -> str:
        """Return the id to use after ``retired`` others of this generation were given up."""
        return f"job-{digest(self.slot, self.generation, retired)[:16]}"


# The nodes of a pool that was made for one DAG run have this label.
RUN_LABEL = "kinetic/run"


def run_digest(dag_id: str, run_id: str) -> str:
    return digest(dag_id, run_id)[:8]
