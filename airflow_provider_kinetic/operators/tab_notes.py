"""What a try saves so that the tab and the sweeper can find its job, or show its error."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from airflow.providers.common.compat.sdk import redact

from airflow_provider_kinetic import links
from airflow_provider_kinetic.airflow_support.job_pointer import (
    ERROR_KEY,
    POINTER_KEY,
    ErrorPointer,
    JobPointer,
)
from airflow_provider_kinetic.core.config.data import location_text
from airflow_provider_kinetic.core.reports import tries
from airflow_provider_kinetic.core.reports.tries import Try
from airflow_provider_kinetic.core.submit.request import Request
from airflow_provider_kinetic.operators import arguments
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

_MAX_ERROR_LENGTH = 4000


class TabNotes:
    """Saves an XCom, and a note in the store that outlasts it.

    :param best_effort: Returns a context in which a failure only logs a warning.
    """

    def __init__(
        self,
        ti: Any,
        conn_id: str,
        overrides: dict[str, str | None],
        best_effort: Callable[[], AbstractContextManager[None]],
    ) -> None:
        # Set once the connection has been read.
        self.store: Store | None = None
        self._ti = ti
        self._conn_id = conn_id
        self._overrides = overrides
        self._best_effort = best_effort
        self._job_id: str | None = None

    def save_job(self, files: JobFiles, request: Request) -> None:
        self._job_id = files.job_id
        described = {}
        with self._best_effort():  # The sweeper needs the pointer, whatever the arguments are.
            described = arguments.describe(request.call)
        with self._best_effort():
            pointer = JobPointer(
                **self._place(),
                job_id=files.job_id,
                generation=request.identity.generation,
                region=request.identity.owner.get("region"),
                output_dir=location_text(request.options.output_dir),
                arguments=described,
            )
            links.save_for_ui(self._ti, POINTER_KEY, pointer.to_dict())
            tries.write(files.store, str(self._ti.id), Try(job_id=files.job_id))

    @contextmanager
    def saving_errors(self) -> Iterator[None]:
        """Save an error that is raised before the job has been submitted."""
        try:
            yield
        except Exception as error:
            with self._best_effort():
                text = str(redact(f"{type(error).__name__}: {error}"))[:_MAX_ERROR_LENGTH]
                pointer = ErrorPointer(**self._place(), error=text)
                links.save_for_ui(self._ti, ERROR_KEY, pointer.to_dict())
                if self.store:
                    tries.write(self.store, str(self._ti.id), Try(job_id=self._job_id, error=text))
            raise

    def _place(self) -> dict[str, Any]:
        return {
            "conn_id": self._conn_id,
            "overrides": self._overrides,
            "store": self.store.uri if self.store else None,
            "try_id": str(self._ti.id),
        }
