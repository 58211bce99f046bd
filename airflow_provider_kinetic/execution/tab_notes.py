"""What a try saves so that the tab and the sweeper can find its job, or show its error."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from airflow_provider_kinetic import links
from airflow_provider_kinetic.airflow_support.job_pointer import (
    ERROR_KEY,
    POINTER_KEY,
    ErrorPointer,
    JobPointer,
)
from airflow_provider_kinetic.airflow_support.moved_names import redact
from airflow_provider_kinetic.core.config.data import location_text
from airflow_provider_kinetic.core.payload.request import Request
from airflow_provider_kinetic.core.reports import tries
from airflow_provider_kinetic.core.reports.tries import Try
from airflow_provider_kinetic.execution.task_try import TaskTry
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

_MAX_ERROR_LENGTH = 4000


class TabNotes:
    """Saves an XCom, and a note in the store that outlasts it."""

    def __init__(self, task: TaskTry) -> None:
        # Set once the connection has been read.
        self.store: Store | None = None
        self._task = task
        self._try_id = str(task.ti.id)
        self._job_id: str | None = None

    def save_job(self, files: JobFiles, request: Request) -> None:
        self._job_id = files.job_id
        with self._task.best_effort("tab"):
            pointer = JobPointer(
                **self._place(),
                job_id=files.job_id,
                generation=request.identity.generation,
                region=request.identity.owner.get("region"),
                output_dir=location_text(request.options.output_dir),
            )
            links.save_for_ui(self._task.ti, POINTER_KEY, pointer.to_xcom())
            tries.write(files.store, self._try_id, Try(job_id=files.job_id))

    @contextmanager
    def saving_errors(self) -> Iterator[None]:
        """Save an error that is raised before the job has been submitted."""
        try:
            yield
        except Exception as error:
            self.save_error(error)
            raise

    def save_error(self, error: Exception) -> None:
        with self._task.best_effort("tab"):
            text = str(redact(f"{type(error).__name__}: {error}"))[:_MAX_ERROR_LENGTH]
            pointer = ErrorPointer(**self._place(), error=text)
            links.save_for_ui(self._task.ti, ERROR_KEY, pointer.to_xcom())
            if self.store:
                tries.write(self.store, self._try_id, Try(job_id=self._job_id, error=text))

    def _place(self) -> dict[str, Any]:
        return {
            "conn_id": self._task.conn_id,
            "overrides": self._task.overrides,
            "store": self.store.uri if self.store else None,
            "try_id": self._try_id,
        }
