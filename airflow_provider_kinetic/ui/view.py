"""The tab's JSON for one try of a task instance: its job, or why there is none."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from airflow_provider_kinetic.airflow_support import task_state
from airflow_provider_kinetic.airflow_support.server_names import State
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.config.prices import Prices
from airflow_provider_kinetic.core.monitor.observer import FINAL_STATES
from airflow_provider_kinetic.core.provenance import documents
from airflow_provider_kinetic.core.reports import account, cost, differences, resources
from airflow_provider_kinetic.core.reports.provenance import JobProvenance
from airflow_provider_kinetic.core.reports.report import (
    Attempt,
    Line,
    Report,
    progress_json,
    records_up_to,
    rehearsal_note,
    report,
    seconds_by_stage,
)
from airflow_provider_kinetic.core.reports.resources import MEASURES, Resources
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.curves import to_json_number
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.ui import database, lookup
from airflow_provider_kinetic.ui.database import Task, TaskKey, TaskTry
from airflow_provider_kinetic.ui.lookup import FoundJob

# Says whether the user may see a DAG's jobs. A cache hit may come from any DAG.
MaySee = Callable[[str], bool]

_CLEARED_STATES = (None, "restarting")


def of_task(key: TaskKey, try_number: int | None, may_see: MaySee) -> dict[str, Any]:
    """Return the view of one try, by default the latest."""
    frame: dict[str, Any] = {"is_live": False, "tries": []}
    try:
        if (task := database.task(key)) is None:
            notice = "There is no such task instance. Of a mapped task, choose one instance."
            return frame | {"notice": notice}
        if not task.is_kinetic:
            notice = "This task does not run on Kinetic, so there is nothing to show here."
            return frame | {"notice": notice}
        selected = _selected_try(task, try_number)
        frame = {
            "is_live": task.state not in State.finished,
            "tries": [{"number": each.number, "state": each.state} for each in task.tries],
            "try_number": selected and selected.number,
            "can_compare": True,
        }
        if selected is None:
            return frame | {"notice": _why_no_try(task)}
        return frame | _of_try(task, selected, may_see)
    except KineticError as error:
        return frame | {"is_live": True, "notice": f"The job cannot be shown for now. {error}"}


def resources_of(key: TaskKey, try_number: int | None) -> dict[str, Any]:
    """Return the resource use and progress of a try's job. They take a read for each host."""
    usages, progress = Resources({}), None
    if found := find(key, try_number):
        records = run_blocking(records_up_to(found.files, found.record))
        usages = run_blocking(resources.read(found.files, records))
        if found.files.outcome(found.record.attempt) is None:
            progress = usages.progress(found.record)
    charts = [
        {"measure": measure, **figures._asdict(), **usages.chart(measure)._asdict()}
        for measure in MEASURES
        if (figures := usages.figures(measure))
    ]
    return {
        "device": usages.device,
        "charts": charts,
        "idle_note": usages.idle_note(),
        "links": list(usages.links.items()),
        # Ages, as a browser's clock may be wrong.
        "progress": progress
        and {
            "seconds": max(0, time.time() - progress.at),
            "seconds_since_work": progress.worked_at and max(0, time.time() - progress.worked_at),
            "is_stalled": progress.is_stalled,
        },
    }


def provenance_of(key: TaskKey, try_number: int | None, may_see: MaySee) -> dict[str, Any]:
    """Return what made a try's job, as rows of text."""
    try:
        if (job := _provenance(key, try_number, may_see)) is None:
            return {"notes": [], "sections": []}
    except (ConfigurationError, UnreadableDocument) as error:
        return {"notes": [str(error)], "sections": []}
    sections = [(title, list(rows.items())) for title, rows in job.sections().items() if rows]
    notes = list(job.notes)
    if try_number and (found := find(key, try_number)) and not found.is_latest:
        notes.insert(0, "A later try ran this job again, and this is its provenance since then.")
    return {"uri": documents.uri_of(job.files), "notes": notes, "sections": sections}


def differences_of(
    key: TaskKey, try_number: int | None, may_see: MaySee, *, with_lines: bool
) -> dict[str, Any]:
    """Return what differs from the task's job in the last run before this one that had a job.

    :param with_lines: Whether to give the changed lines of files, which a download would.
    """
    before = database.previous_run(key)
    try:
        old = before and _provenance(before, None, may_see)
        new = _provenance(key, try_number, may_see)
    except ConfigurationError as error:
        return {"run_id": None, "notes": [str(error)]}
    if not (before and old and new):
        return {"run_id": None, "notes": ["There is no earlier run with a job to compare."]}
    found, notes = differences.between(old, new)
    if not with_lines:
        found = [replace(each, details=[]) if each.section == "Files" else each for each in found]
    return {**before._asdict(), "notes": notes, "rows": list(map(asdict, found))}


def _provenance(key: TaskKey, try_number: int | None, may_see: MaySee) -> JobProvenance | None:
    task = database.task(key)
    selected = task and _selected_try(task, try_number)
    files = lookup.with_provenance(task, selected) if task and selected else None
    if files is None:
        return None
    job = JobProvenance.read(files.store, files.job_id)
    # That of a cache hit has the names, variables and code of the job that ran.
    if job.files.job_id != files.job_id and not may_see(job.given.owner.get("dag_id", "")):
        raise ConfigurationError(
            f"{files.job_id} was a cache hit. Its provenance is that of a job you may not see."
        )
    return job


def find(key: TaskKey, try_number: int | None) -> FoundJob | None:
    task = database.task(key)
    selected = task and _selected_try(task, try_number)
    return lookup.of_try(task, selected)[0] if task and selected else None


def _selected_try(task: Task, number: int | None) -> TaskTry | None:
    """Return the try to show. A cleared task has none by default, as its last one is outdated."""
    if number is not None:
        return next((each for each in task.tries if each.number == number), None)
    return task.tries[-1] if task.tries and task.state is not None else None


def _why_no_try(task: Task) -> str:
    paused = " Its DAG is paused." if task.is_paused else ""
    if task.state is None and task.tries:
        return f"This task was cleared, and has not run again.{paused} Its earlier tries are above."
    if task.tries:
        return "The task has no such try."
    if task.state in State.finished:
        return f"This task did not run, so it has no job: its state is {task.state}."
    return f"This task has not started yet.{paused}"


def _of_try(task: Task, selected: TaskTry, may_see: MaySee) -> dict[str, Any]:
    found, error = lookup.of_try(task, selected)
    is_last = selected == task.tries[-1]
    if found is None:
        if error:
            return {"notice": "This try failed before it submitted a job.", "error": _error(error)}
        if is_last and selected.state not in State.finished:
            return {"notice": "This task has not submitted its job yet."}
        return {
            "notice": "There is no job to show: this try ended before it submitted one, or the "
            "job's files are no longer in its store. The task's log says which."
        }
    job_report = run_blocking(report(found.files, found.record))
    has_ended = job_report.last.state in FINAL_STATES
    job = _present(job_report, found.task_store.prices)
    if origin := found.record.origin:
        job["cache_note"] = origin.note(names_task=may_see(origin.owner.get("dag_id", "")))
    if is_last:
        job |= what_the_task_adds(task.state, job_report.last.state)
    if error:
        job["error"] = _error(error)
    return {"job": job} if has_ended else {"job": job, "is_live": True}


def what_the_task_adds(task: str | None, job: str) -> dict[str, str]:
    """Return the job's fields that change if a person has overruled it, given both states."""
    event = task_state.event_of(task)
    is_abandoned = task in State.finished or task in _CLEARED_STATES
    if is_abandoned and job not in FINAL_STATES:
        reason = f"Its task {event}. If the job stays, stop it with: airflow kinetic jobs prune"
        return {"state": "stopping", "reason": reason}
    if task in _CLEARED_STATES and job != "stopped":
        return {"task_note": "The task was cleared after this try."}
    if (task, job) == ("success", "failed"):
        return {"task_note": f"The task {event} after its job had failed."}
    if (task, job) == ("failed", "success"):
        return {"task_note": f"The job succeeded, and then its task failed or {event}."}
    return {}


def _error(text: str) -> dict[str, str]:
    return {"message": text, "traceback": ""}


def _present(job_report: Report, prices: Prices) -> dict[str, Any]:
    last, record = job_report.last, job_report.last.record
    final_summary, reason = last.final_summary, last.reason
    failure = final_summary.failure if last.state == "failed" else None
    if last.state == "failed" and not failure:
        reason = "The task's log has the error."
    estimate = cost.estimate(job_report.attempts, prices)
    return {
        "id": record.job_id,
        "state": last.state,
        "reason": reason,
        "accelerator": record.accelerator,
        "hosts": record.hosts,
        "place": record.place,
        "output_uri": record.output_uri,
        "rehearsal": rehearsal_note(record),
        "is_cached": record.origin is not None,
        "cache_note": record.cache_note,
        "chips": record.chips,
        "chip_hours": job_report.chip_hours,
        "cost": str(estimate) if estimate else None,
        "seconds": seconds_by_stage(job_report.attempts),
        "shards": job_report.shards and progress_json(job_report.shards),
        "account": _account(job_report),
        "attempts": list(map(_attempt, job_report.attempts)),
        "metrics": [present_metric(name, line) for name, line in job_report.metrics.items()],
        "error": failure and {"message": failure.message, "traceback": failure.traceback},
    }


def _account(job_report: Report) -> dict[str, Any]:
    parts = account.shown(account.of_job(job_report.attempts))
    return {
        "title": account.title(job_report.last),
        "parts": [
            {"name": part, "label": account.LABELS[part], "seconds": seconds}
            for part, seconds in parts.items()
        ],
    }


def _attempt(attempt: Attempt) -> dict[str, Any]:
    failure = attempt.final_summary.failure
    return {
        "number": attempt.record.attempt,
        "try_number": attempt.record.try_number,
        "state": attempt.state,
        "hardware": _hardware(attempt.record),
        "reason": failure.message.partition("\n")[0] if failure else attempt.reason,
        "spans": [span._asdict() for span in attempt.spans],
    }


def _hardware(record: JobRecord) -> str:
    """Return what an attempt had, if that may differ from one attempt to the next."""
    parts = (record.choice_name if record.choices else None, record.memory)
    return ", ".join(filter(None, parts))


def present_metric(name: str, line: Line) -> dict[str, Any]:
    return {
        "name": name,
        "steps": [step for step, _ in line.points],
        "values": [to_json_number(value) for _, value in line.points],
        "restarts": line.restarts,
    }
