"""Reports a finished job to Airflow: asset events, lineage and metrics."""

from __future__ import annotations

import dataclasses
import json
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import quote

from airflow.providers.common.compat.sdk import Stats, get_hook_lineage_collector, redact
from airflow.sdk import Asset, BaseHook, Context
from airflow.sdk.definitions.asset import AssetRef

from airflow_provider_kinetic.core.reports.report import Report, seconds_by_stage
from airflow_provider_kinetic.runtime.contract import values
from airflow_provider_kinetic.runtime.contract.curves import to_json_number
from airflow_provider_kinetic.runtime.contract.protocol import Failure, JobRecord, Stage

# The largest return value, as JSON, that is copied into an asset event.
MAX_EVENT_VALUE_BYTES = 4096


def masked(failure: Failure) -> Failure:
    """Return the failure with Airflow's secrets masked, such as a password from a template."""
    message, traceback = (str(redact(text)) for text in (failure.message, failure.traceback))
    return dataclasses.replace(failure, message=message, traceback=traceback)


def describe_outlets(
    context: Context, record: JobRecord, value: Any, report: Report | None
) -> None:
    """Add the job's id, output URI, metrics and value to the extra of the task's asset events.

    Keys that are already set are kept.
    """
    last_values = report.last_values if report else {}
    extra: dict[str, Any] = {
        "job_id": record.origin.job_id if record.origin else record.job_id,
        "output_uri": record.output_uri,
        "metrics": {name: to_json_number(number) for name, number in last_values.items()},
    }
    pushes_xcom = getattr(context["task"], "do_xcom_push", True)
    plain = values.plain(value)  # An event's extra is ordinary JSON.
    if pushes_xcom and len(json.dumps(plain)) <= MAX_EVENT_VALUE_BYTES:
        extra["value"] = plain
    for outlet in context["outlets"]:
        if isinstance(outlet, Asset | AssetRef):
            event = context["outlet_events"][outlet]
            event.extra = extra | event.extra


def collect_lineage(hook: BaseHook, record: JobRecord) -> None:
    """Register the job's inputs and output location with Airflow's lineage collector."""
    # Making the collector imports other providers' hooks, which takes a third of a second.
    if not _may_have_lineage_reader():
        return
    collector = get_hook_lineage_collector()
    for origin in record.inputs:
        collector.add_input_asset(hook, uri=_as_uri(origin))
    collector.add_output_asset(hook, uri=_as_uri(record.output_uri))


def emit_stats(ti: Any, report: Report) -> None:
    """Emit this try's queue time, run time and preemption count as Airflow metrics."""
    record = report.last.record
    if record.origin:
        return
    # Only this try's attempts, as each earlier try emitted its own.
    seconds = seconds_by_stage(report.attempts[-record.restarts - 1 :])
    tags = {"dag_id": ti.dag_id, "task_id": ti.task_id, "accelerator": record.accelerator}
    for name, stage in (("queue_time", Stage.QUEUE), ("run_time", Stage.RUN)):
        Stats.timing(f"kinetic.{name}", timedelta(seconds=seconds.get(stage, 0)), tags=tags)
    if record.preemptions:
        Stats.incr("kinetic.preemptions", record.preemptions, tags=tags)


def _may_have_lineage_reader() -> bool:
    """Return whether a plugin, such as OpenLineage's, may read the collector."""
    try:
        from airflow.sdk.plugins_manager import get_hook_lineage_readers_plugins
    except ImportError:  # Airflow 3.1 cannot be asked.
        return True
    return bool(get_hook_lineage_readers_plugins())


def _as_uri(location: str) -> str:
    """Return a path or URI as a percent-encoded URI, as an asset's URI must be ASCII."""
    return Path(location).as_uri() if location.startswith("/") else quote(location, safe=":/?=&")
