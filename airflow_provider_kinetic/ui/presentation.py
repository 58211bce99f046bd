"""Converts a job's report to the JSON that the tab renders."""

from __future__ import annotations

from typing import Any

from airflow_provider_kinetic.core.config.prices import Prices
from airflow_provider_kinetic.core.reports import cost
from airflow_provider_kinetic.core.reports.report import (
    Attempt,
    Line,
    Report,
    rehearsal_note,
    seconds_by_stage,
)
from airflow_provider_kinetic.core.reports.resources import MEASURES, Resources
from airflow_provider_kinetic.runtime.contract.curves import to_json_number
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord


def present(report: Report, prices: Prices) -> dict[str, Any]:
    last, record = report.last, report.last.record
    final_summary, reason = last.final_summary, last.reason
    failure = final_summary.failure if last.state == "failed" else None
    if last.state == "failed" and not failure:
        reason = "The task's log has the error."
    estimate = cost.estimate(report.attempts, prices)
    return {
        "id": record.job_id,
        "state": last.state,
        "reason": reason,
        "accelerator": record.accelerator,
        "hosts": record.hosts,
        "place": record.place,
        "rehearsal": rehearsal_note(record),
        "is_cached": record.origin is not None,
        "cache_note": record.cache_note,
        "chips": record.chips,
        "chip_hours": report.chip_hours,
        "cost": str(estimate) if estimate else None,
        "seconds": seconds_by_stage(report.attempts),
        "attempts": list(map(_attempt, report.attempts)),
        "metrics": [present_metric(name, line) for name, line in report.metrics.items()],
        "error": failure and {"message": failure.message, "traceback": failure.traceback},
    }


def present_resources(resources: Resources) -> dict[str, Any]:
    charts = [
        {"measure": measure, **figures._asdict(), **resources.chart(measure)._asdict()}
        for measure in MEASURES
        if (figures := resources.figures(measure))
    ]
    return {
        "device": resources.device,
        "charts": charts,
        "idle_note": resources.idle_note(),
        "links": list(resources.links.items()),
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
