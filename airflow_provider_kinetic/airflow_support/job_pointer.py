"""The XCom through which the UI tab and the sweeper find a task's job."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from airflow_provider_kinetic.airflow_support import connections
from airflow_provider_kinetic.core.config.connection import OVERRIDABLE_FIELDS, ConnectionConfig
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.documents import Document

POINTER_KEY = "_kinetic_job"
# Saved in place of a job's id by a try that failed before it submitted one.
ERROR_KEY = "_kinetic_error"


def _read_overrides(stored: dict[str, Any]) -> dict[str, str | None]:
    # An edited XCom must not override any other field of the connection.
    return {name: stored.get(name) for name in OVERRIDABLE_FIELDS}


@dataclass(frozen=True, kw_only=True)
class Pointer(Document):
    """Where a try of a task keeps its files, stored as an XCom.

    Users can edit an XCom, so it holds no server's address and no credentials.
    """

    conn_id: str
    # The task's project, zone, cluster and namespace, each None if the task does not set it.
    overrides: Annotated[dict[str, str | None], _read_overrides]
    # The connection's store at the time, and Airflow's id of the try. Older pointers have neither.
    store: str | None = None
    try_id: str | None = None

    @classmethod
    def from_xcom(cls, saved: object) -> Self:
        """Parse an XCom value, which is either a dict or its JSON text."""
        return cls.from_json(saved if isinstance(saved, str) else json.dumps(saved))

    @property
    def address(self) -> str:
        """A text that is equal for pointers with the same connection, overrides and store."""
        return repr((self.conn_id, self.overrides, self.store))

    def to_xcom(self) -> str:
        """Return the value to save, which is text, as are the links that Airflow itself saves.

        A retry has the site's XCom backend purge both, though it has written neither.
        """
        return self.to_json().decode()

    def read_connection(self, team: str | None) -> ConnectionConfig:
        """Return the settings of the task's connection, for a process other than its worker."""
        conn = connections.read(self.conn_id, self.overrides, team)
        if conn.is_embedded and self.store not in (None, conn.site.store):
            raise ConfigurationError(
                f"There is no connection {self.conn_id!r} here, but the task had one, with the "
                f"store {self.store!r}."
            )
        return conn


@dataclass(frozen=True, kw_only=True)
class JobPointer(Pointer):
    """A task's job."""

    job_id: str
    # The task's max_tries when it claimed the job. Clearing raises it; a retry does not.
    generation: int | None = None
    # Identifies the iteration, if the task is in a task group's loop.
    region: str | None = None
    # The task's own output_dir. A job can rewrite the one in its record, but not this.
    output_dir: str | None = None
    # Short, masked texts of the call's arguments. Only older pointers have them.
    arguments: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ErrorPointer(Pointer):
    """The masked error of a try that submitted no job."""

    error: str
