"""The tab's JSON for comparing a mapped task's instances, or a task's recent runs."""

from __future__ import annotations

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from airflow_provider_kinetic.airflow_support.job_pointer import Pointer
from airflow_provider_kinetic.airflow_support.server_names import State
from airflow_provider_kinetic.core.aio import run_blocking, threads
from airflow_provider_kinetic.core.monitor.observer import FINAL_STATES
from airflow_provider_kinetic.core.provenance import documents
from airflow_provider_kinetic.core.reports.report import Line, Report, report, seconds_by_stage
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.execution.context_values import PLAIN_KEYS
from airflow_provider_kinetic.runtime.contract.curves import to_json_number
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import Origin
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.ui import database, lookup, view
from airflow_provider_kinetic.ui.database import Task, TaskKey, TaskTry

Over = Literal["instances", "runs"]

MAX_INSTANCES = 50
MAX_RUNS = 10
MAX_ARGUMENTS = 40
# The context's dates and ids differ in every run, and say nothing about the model.
_NOT_COMPARED = set(PLAIN_KEYS) - {"params"}
_FAILED_STATES = ("failed", "up_for_retry")


@dataclass
class _Row:
    """What is known of one task instance. One with no job still has a state."""

    key: TaskKey
    state: str
    note: str = ""
    job: Report | None = None
    arguments: dict[str, str] | None = None
    # How many earlier tries failed, and the number and error of the last of them.
    failed_tries: dict[str, Any] = field(default_factory=dict)
    is_live: bool = False

    @property
    def metrics(self) -> dict[str, Line]:
        return self.job.metrics if self.job else {}


def compare(key: TaskKey, over: Over, metric: str | None, may_see: view.MaySee) -> dict[str, Any]:
    """Return a row for each instance, with its job's final metrics and the curve of one."""
    limit = MAX_INSTANCES if over == "instances" else MAX_RUNS
    query = database.mapped_instances if over == "instances" else database.recent_runs
    peers = query(key, limit + 1)
    shown = peers[:limit]
    rows = list(threads("kinetic-comparison", 8).map(_Reader().row, shown))
    names = list(dict.fromkeys(name for row in rows for name in row.metrics))
    if metric not in names:
        metric = _longest_curve(names, rows)
    varied = _varied([row.arguments for row in rows if row.arguments is not None])
    return {
        "arguments": varied[:MAX_ARGUMENTS],
        "other_arguments": len(varied[MAX_ARGUMENTS:]),
        "metrics": names,
        "metric": metric,
        "rows": [
            _present(row, varied[:MAX_ARGUMENTS], metric, may_see)
            | {"run_after": peer.run_after, "is_current": row.key == key}
            for peer, row in zip(shown, rows, strict=True)
        ],
        "has_more": len(peers) > limit,
        "is_live": any(row.is_live for row in rows),
    }


class _Reader:
    """Reads the rows of one request, and each connection among them once."""

    def __init__(self) -> None:
        self._stores: dict[str, lookup.TaskStore] = {}
        self._lock = threading.Lock()

    def row(self, peer: database.Peer) -> _Row:
        # A mapped task that was never expanded has one instance, with no index.
        try:
            task = database.task(peer.key) or database.task(peer.key._replace(map_index=-1))
        except UnreadableDocument as error:  # Users can edit an XCom.
            return _Row(peer.key, "unknown", f"Its job cannot be shown. {error}")
        if task is None:
            return _Row(peer.key, "absent", "This run has no such task instance.")
        state = task.state or ("cleared" if task.tries else "not_started")
        row = _Row(task.key, state, is_live=task.state not in State.finished)
        if not (task.is_kinetic and task.tries):
            return row
        # A cleared task's last try is outdated, as is its job.
        earlier = task.tries if task.state is None else task.tries[:-1]
        if failed := [each for each in earlier if each.state in _FAILED_STATES]:
            row.failed_tries = {"count": len(failed), "number": failed[-1].number, "error": ""}
        try:
            if task.state is not None:
                self._add_last_try(row, task)
            if failed:
                row.failed_tries["error"] = self._read(task, failed[-1])[2]
        except KineticError as error:
            row.note, row.is_live = f"Its job cannot be shown for now. {error}", True
        return row

    def _add_last_try(self, row: _Row, task: Task) -> None:
        files, row.job, row.note = self._read(task, task.tries[-1])
        if row.job:
            job_state = row.job.last.state
            row.is_live |= job_state not in FINAL_STATES
            if task.state in ("running", "deferred") and job_state not in FINAL_STATES:
                row.state = job_state
            added = view.what_the_task_adds(task.state, job_state)
            row.note = added.get("reason") or f"{added.get('task_note', '')} {row.note}".strip()
        elif not (row.note or row.is_live):
            files = lookup.with_provenance(task, task.tries[-1], self._open)
            gone = "Its job has been pruned, and its metrics with it."
            row.note = gone if files else "It had no job, or its job's files are gone."
        if files:
            row.arguments = _arguments(task, files, row.job)

    def _read(self, task: Task, selected: TaskTry) -> tuple[JobFiles | None, Report | None, str]:
        """Return a try's job and its report, and why the try failed or what it waits for."""
        found, error = lookup.of_try(task, selected, self._open)
        if found is None:
            return None, None, error
        job = run_blocking(report(found.files, found.record))
        if job.last.state == "failed":
            failure = job.last.final_summary.failure
            error = error or (failure.message if failure else "The task's log has the error.")
        return found.files, job, error or job.last.reason

    def _open(self, key: TaskKey, pointer: Pointer | None) -> lookup.TaskStore:
        address = pointer.address if pointer else ""
        with self._lock:
            if address not in self._stores:
                self._stores[address] = lookup.TaskStore.of(key, pointer)
            return self._stores[address]


def _arguments(task: Task, files: JobFiles, job: Report | None) -> dict[str, str]:
    """Return a text for a job's accelerator, and for each leaf of its arguments."""
    texts, ending = {}, None
    with suppress(UnreadableDocument):
        if given := documents.read(files):
            texts = {name: _unquoted(text) for name, text in given.arguments.items()}
        ending = None if job else documents.read_ending(files)
    if not texts and task.pointer:
        texts = task.pointer.arguments
    accelerator = job.last.record.choice_name if job else ending and ending.accelerator
    own = {name: text for name, text in texts.items() if name not in _NOT_COMPARED}
    return {"accelerator": accelerator} | own if accelerator else own


def _unquoted(text: str) -> str:
    """Return a string without its quotes. A command's numbers have them too."""
    with suppress(ValueError):
        if text.startswith('"'):
            return str(json.loads(text)) or text
    return text


def _longest_curve(names: list[str], rows: list[_Row]) -> str | None:
    def points(name: str) -> int:
        return sum(len(row.metrics[name].points) for row in rows if name in row.metrics)

    return max(names, key=points, default=None)


def _varied(arguments: list[dict[str, str]]) -> list[str]:
    """Return the names of the arguments that are not the same for all."""
    names = dict.fromkeys(name for own in arguments for name in own)
    return [name for name in names if len({own.get(name) for own in arguments}) > 1]


def _present(
    row: _Row, varied: list[str], metric: str | None, may_see: view.MaySee
) -> dict[str, Any]:
    job, line = row.job, row.metrics.get(metric or "")
    origin = job.last.record.origin if job else None
    finals = job.last_values if job else {}
    return row.key._asdict() | {
        "state": row.state,
        "job_state": job and job.last.state,
        "note": row.note,
        "failed_tries": row.failed_tries or None,
        "origin": origin and _origin(origin, may_see),
        "arguments": [(row.arguments or {}).get(name) for name in varied],
        "seconds": sum(seconds_by_stage(job.attempts).values()) if job and not origin else None,
        "finals": {name: to_json_number(value) for name, value in finals.items()},
        "curve": view.present_metric(metric, line) if metric and line else None,
    }


def _origin(origin: Origin, may_see: view.MaySee) -> dict[str, str]:
    """Return the task instance that computed a cached result, or nothing if it may not be named."""
    place = {name: origin.owner.get(name, "") for name in TaskKey._fields}
    return place if may_see(place["dag_id"]) and all(place.values()) else {}
