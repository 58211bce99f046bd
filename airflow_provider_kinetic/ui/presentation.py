"""Converts a job's report to the JSON that the tab renders."""

from __future__ import annotations

from typing import Any

from airflow_provider_kinetic.core.monitor.report import Attempt, Line, Report, seconds_by_stage
from airflow_provider_kinetic.runtime.contract.curves import to_json_number
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord


def present(report: Report, is_watched: bool) -> dict[str, Any]:
    """Return the job's JSON. ``is_watched`` is whether its task is still unfinished."""
    last, record = report.last, report.last.record
    final_summary, reason = last.final_summary, last.reason
    failure = final_summary.failure if last.state == "failed" else None
    if last.state == "failed" and not failure:
        reason = "The task's log has the error."
    if not is_watched and last.state in ("waiting", "running", "finishing"):
        reason = "Its task has ended. If this stays, stop the job with: airflow kinetic jobs prune"
    return {
        "id": record.job_id,
        "state": last.state,
        "reason": reason,
        "accelerator": record.accelerator,
        "hosts": record.hosts,
        "place": record.place,
        "is_cached": record.origin is not None,
        "cache_note": record.cache_note,
        "chips": record.chips,
        "chip_hours": report.chip_hours,
        "seconds": seconds_by_stage(report.attempts),
        "attempts": list(map(_attempt, report.attempts)),
        "metrics": [_metric(name, line) for name, line in report.metrics.items()],
        "output_uri": record.output_uri,
        "outputs": None if final_summary.outputs is None else list(final_summary.outputs.items()),
        "has_more_outputs": final_summary.has_more_outputs,
        "error": failure and {"message": failure.message, "traceback": failure.traceback},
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


def _metric(name: str, line: Line) -> dict[str, Any]:
    return {
        "name": name,
        "steps": [step for step, _ in line.points],
        "values": [to_json_number(value) for _, value in line.points],
        "restarts": line.restarts,
    }
