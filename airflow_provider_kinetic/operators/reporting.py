"""Telling Airflow how a job went: its log, asset events, lineage and metrics."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote

from airflow.providers.common.compat.sdk import Stats, get_hook_lineage_collector, redact
from airflow.sdk import Asset, BaseHook, Context
from airflow.sdk.definitions.asset import AssetRef
from rich.filesize import decimal

from airflow_provider_kinetic.airflow_support.task_log import escape_group_markers
from airflow_provider_kinetic.core.monitor.report import Report, seconds_by_stage
from airflow_provider_kinetic.runtime.contract.curves import to_json_number
from airflow_provider_kinetic.runtime.contract.protocol import Failure, JobRecord, Stage

MAX_EVENT_VALUE_BYTES = 4096
_METRICS_IN_SUMMARY = 12


def masked(failure: Failure) -> Failure:
    """Hide what Airflow hides in the log, such as a password that a template gave the function."""
    message, traceback = (str(redact(text)) for text in (failure.message, failure.traceback))
    return dataclasses.replace(failure, message=message, traceback=traceback)


def log_summary(log: Any, report: Report) -> None:
    for line in _summary(report):
        log.info("%s", escape_group_markers(line))


def describe_outlets(
    context: Context, record: JobRecord, value: Any, report: Report | None
) -> None:
    last_values = report.last_values if report else {}
    facts: dict[str, Any] = {
        "job_id": record.job_id,
        "output_uri": record.output_uri,
        "metrics": {name: to_json_number(number) for name, number in last_values.items()},
    }
    if (
        getattr(context["task"], "do_xcom_push", True)
        and len(json.dumps(value)) <= MAX_EVENT_VALUE_BYTES
    ):
        facts["value"] = value
    for outlet in context["outlets"]:
        if isinstance(outlet, Asset | AssetRef):
            event = context["outlet_events"][outlet]
            event.extra = facts | event.extra


def collect_lineage(hook: BaseHook, record: JobRecord) -> None:
    collector = get_hook_lineage_collector()
    for origin in record.inputs:
        collector.add_input_asset(hook, uri=_as_uri(origin))
    collector.add_output_asset(hook, uri=_as_uri(record.output_uri))


def emit_stats(ti: Any, report: Report) -> None:
    record = report.last.record
    # Those of earlier tries were counted when they ended.
    seconds = seconds_by_stage(report.attempts[-record.preemptions - 1 :])
    tags = {"dag_id": ti.dag_id, "task_id": ti.task_id, "accelerator": record.accelerator}
    for name, stage in (("queue_time", Stage.QUEUE), ("run_time", Stage.RUN)):
        Stats.timing(f"kinetic.{name}", timedelta(seconds=seconds.get(stage, 0)), tags=tags)
    if record.preemptions:
        Stats.incr("kinetic.preemptions", record.preemptions, tags=tags)


def _summary(report: Report) -> Iterator[str]:
    record = report.last.record
    cost = f", {report.chip_hours:.3f} chip-hours" if record.chips else ""
    yield (
        f"Job {record.job_id}: {report.last.state} on {record.accelerator}, "
        f"{record.attempt} attempt(s){cost}"
    )
    times = seconds_by_stage(report.attempts).items()
    yield "Time: " + ", ".join(f"{stage} {_duration(seconds)}" for stage, seconds in times)
    if values := [f"{name} {value:.4g}" for name, value in report.last_values.items()]:
        more = len(values) - _METRICS_IN_SUMMARY
        yield (
            "Metrics: " + ", ".join(values[:_METRICS_IN_SUMMARY]) + f" and {more} more" * (more > 0)
        )
    if outputs := (final_summary := report.last.final_summary).outputs:
        amount = f"{len(outputs)} file(s), {decimal(sum(outputs.values()))}"
        yield f"Outputs: {'over ' * final_summary.has_more_outputs}{amount}, in {record.output_uri}"


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _as_uri(place: str) -> str:
    """An asset's URI must be ASCII."""
    return Path(place).as_uri() if place.startswith("/") else quote(place, safe=":/?=&")
