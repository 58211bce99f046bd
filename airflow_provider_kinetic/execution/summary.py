"""The lines that end a task's log: the job's state, time, cost, resources, metrics and outputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from airflow_provider_kinetic.airflow_support.task_log import escape_group_markers
from airflow_provider_kinetic.core.config.prices import Prices
from airflow_provider_kinetic.core.reports import account, cost
from airflow_provider_kinetic.core.reports.outputs import size_text
from airflow_provider_kinetic.core.reports.report import Report, rehearsal_note, seconds_by_stage
from airflow_provider_kinetic.core.reports.resources import Resources
from airflow_provider_kinetic.runtime.contract.name_lists import first_few
from airflow_provider_kinetic.runtime.diagnostics import usage

_MAX_METRICS = 12


def log(task_log: Any, report: Report, used: Resources, prices: Prices) -> None:
    for line in lines(report, used, prices):
        task_log.info("%s", escape_group_markers(line))


def lines(report: Report, used: Resources, prices: Prices) -> Iterator[str]:
    record = report.last.record
    if record.origin:
        yield f"Job {record.job_id}: {record.cache_note}"
    else:
        yield _headline(report, prices)
        if note := rehearsal_note(record):
            yield note
        if report.shards:
            yield str(report.shards)
        times = seconds_by_stage(report.attempts).items()
        yield "Time: " + ", ".join(f"{stage} {_duration(seconds)}" for stage, seconds in times)
        yield from _account_line(report)
        yield from _resource_lines(used)
    if values := [f"{name} {_number(value)}" for name, value in report.last_values.items()]:
        yield f"Metrics: {first_few(values, _MAX_METRICS)}"
    # What a failed job finds in a shared location may be another's. Its log says where its own is.
    is_own = report.last.state == "success" or record.output_uri.endswith(record.job_id)
    if is_own and (outputs := report.last.final_summary.outputs):
        over = "over " if report.last.final_summary.has_more_outputs else ""
        size = size_text(sum(outputs.values()))
        yield f"Outputs: {over}{len(outputs)} file(s), {size}, in {record.output_uri}"


def _headline(report: Report, prices: Prices) -> str:
    record = report.last.record
    parts = [f"{report.last.state} on {record.choice_name}", f"{record.attempt} attempt(s)"]
    if report.chip_hours:
        parts.append(f"{report.chip_hours:.3f} chip-hours")
    if estimate := cost.estimate(report.attempts, prices):
        parts.append(f"estimated cost {estimate}")
    return f"Job {record.job_id}: {', '.join(parts)}"


def _account_line(report: Report) -> Iterator[str]:
    parts = account.shown(account.of_job(report.attempts))
    if whole := sum(parts.values()):
        texts = (
            f"{account.LABELS[part]} {_duration(seconds)} ({seconds / whole:.0%})"
            for part, seconds in parts.items()
        )
        yield f"{account.title(report.last)} of {_duration(whole)}: {', '.join(texts)}"


def _resource_lines(used: Resources) -> Iterator[str]:
    peaks, means = [], []
    if busy := used.figures(usage.UTILISATION):
        peaks.append(f"{used.device} {busy.peak:.0f}%")
        means.append(f"{used.device} {busy.mean:.0f}%")
    if cpu := used.figures(usage.CPU):
        peaks.append(f"CPU {cpu.peak:.1f} cores")
        means.append(f"CPU {cpu.mean:.1f} cores")
    sizes = {
        usage.DEVICE_MEMORY: f"{used.device} memory",
        usage.MEMORY: "memory",
        usage.DISK: "disk",
    }
    for measure, name in sizes.items():
        if figures := used.figures(measure):
            limit = f" of {_size(figures.limit)}" if figures.limit else ""
            peaks.append(f"{name} {_size(figures.peak)}{limit}")
    if peaks:
        yield f"Peak use: {', '.join(peaks)}"
    if means:
        yield f"Mean use: {', '.join(means)}"
    if note := used.idle_note():
        yield note


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _size(size: float) -> str:
    """Format bytes in the binary units in which ``memory=`` and ``disk=`` are usually given."""
    return f"{size / 2**30:.1f} GiB" if size >= 1000 * 2**20 else f"{size / 2**20:.0f} MiB"


def _number(value: float) -> str:
    """Format a metric with four digits, or with as many as show that it is not a whole number."""
    for digits in range(4, 10):
        text = f"{value:.{digits}g}"
        if abs(value) >= 1000 or value == float(text) or not float(text).is_integer():
            break
    return text
