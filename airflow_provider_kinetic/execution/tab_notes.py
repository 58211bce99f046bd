"""What a try saves so that the tab and the sweeper can find its job, or show its error."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from airflow_provider_kinetic import links
from airflow_provider_kinetic.airflow_support.job_pointer import (
    ERROR_KEY,
    POINTER_KEY,
    ErrorPointer,
    JobPointer,
)
from airflow_provider_kinetic.airflow_support.moved_names import redact
from airflow_provider_kinetic.core.config.data import Data, location_text
from airflow_provider_kinetic.core.payload.call.packing import Call, FunctionCall
from airflow_provider_kinetic.core.payload.request import Request
from airflow_provider_kinetic.core.provenance import arguments
from airflow_provider_kinetic.core.reports import tries
from airflow_provider_kinetic.core.reports.tries import Try
from airflow_provider_kinetic.execution.context_values import PLAIN_KEYS
from airflow_provider_kinetic.execution.task_try import TaskTry
from airflow_provider_kinetic.runtime.contract.secrets import may_be_secret
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.user.shards import Shards

_MAX_ERROR_LENGTH = 4000
_MAX_ARGUMENTS = 40
_MAX_LENGTH = 60
_PLAIN = (str, int, float, type(None))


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
        described = {}
        # The sweeper needs the pointer, whatever the arguments are.
        with self._task.best_effort("tab"):
            described = describe_arguments(request.call)
        with self._task.best_effort("tab"):
            pointer = JobPointer(
                **self._place(),
                job_id=files.job_id,
                generation=request.identity.generation,
                region=request.identity.owner.get("region"),
                output_dir=location_text(request.options.output_dir),
                arguments=described,
            )
            links.save_for_ui(self._task.ti, POINTER_KEY, pointer.to_xcom())
            tries.write(files.store, self._try_id, Try(job_id=files.job_id))

    @contextmanager
    def saving_errors(self) -> Iterator[None]:
        """Save an error that is raised before the job has been submitted."""
        try:
            yield
        except Exception as error:
            with self._task.best_effort("tab"):
                text = str(redact(f"{type(error).__name__}: {error}"))[:_MAX_ERROR_LENGTH]
                pointer = ErrorPointer(**self._place(), error=text)
                links.save_for_ui(self._task.ti, ERROR_KEY, pointer.to_xcom())
                if self.store:
                    tries.write(self.store, self._try_id, Try(job_id=self._job_id, error=text))
            raise

    def _place(self) -> dict[str, Any]:
        return {
            "conn_id": self._task.conn_id,
            "overrides": self._task.overrides,
            "store": self.store.uri if self.store else None,
            "try_id": self._try_id,
        }


def describe_arguments(call: Call) -> dict[str, str]:
    """Return a short, masked text for each plain argument, or each plain item of a dict."""
    if isinstance(call, FunctionCall):
        # The context's dates and ids differ in every run, and say nothing about the model.
        kwargs = {k: v for k, v in call.kwargs.items() if k == "params" or k not in PLAIN_KEYS}
        call = replace(call, kwargs=kwargs)
    texts = itertools.islice(_texts(arguments.named(call)), _MAX_ARGUMENTS)
    return {str(redact(name))[:_MAX_LENGTH]: _shortened(text) for name, text in texts}


def _texts(named: Mapping[Any, Any], depth: int = 0) -> Iterator[tuple[str, str]]:
    for name, value in itertools.islice(named.items(), _MAX_ARGUMENTS):
        if isinstance(value, Data):
            value = location_text(value.source)
        elif isinstance(value, Shards):
            folder = location_text(value.source)
            value = f"{folder.rstrip('/')}/{value.pattern}" if folder else value.source
        if isinstance(value, Mapping) and depth < 2:
            for inner, text in _texts(value, depth + 1):
                yield f"{name}.{inner}", _masked(text, str(name))
        elif isinstance(value, _PLAIN):
            yield str(name), _masked(str(value), str(name))
        elif isinstance(value, list | tuple) and all(isinstance(v, _PLAIN) for v in value[:6]):
            # Masked before it is cut short, or the start of a secret would show.
            yield str(name), reprlib.repr(redact(list(value[:7]), str(name)))


def _masked(text: str, name: str) -> str:
    """Mask as Airflow does, but keep settings like max_tokens, which it takes for secrets."""
    if text in ("true", "false"):  # Airflow masks the value of TOKENIZERS_PARALLELISM everywhere.
        return text
    if not may_be_secret(name, text):
        name = name.lower().replace("token", "")
    return str(redact(text, name))


def _shortened(text: str) -> str:
    """Cut out the middle, as paths differ at their end."""
    half = _MAX_LENGTH // 2
    return text if len(text) <= _MAX_LENGTH else f"{text[: half - 1]}…{text[-half:]}"
