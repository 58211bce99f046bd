"""Builds a job's report: its attempts, stage times, chip-hours and metrics."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.monitor.outcome import hosts_ended_at, state_of
from airflow_provider_kinetic.core.reports.outputs import without_folders
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract import curves
from airflow_provider_kinetic.runtime.contract.curves import Point
from airflow_provider_kinetic.runtime.contract.protocol import (
    HEARTBEAT_INTERVAL,
    Activity,
    Cause,
    Failure,
    FinalSummary,
    JobRecord,
    Result,
    SchedulingStatus,
    Stage,
)
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

# The most output files and attempts that a report lists.
MAX_OUTPUTS = 1000
MAX_ATTEMPTS = 100


class Span(NamedTuple):
    """The time that an attempt spent in one stage."""

    stage: Stage
    began_at: float
    seconds: float


class Line(NamedTuple):
    """One metric's curve across all attempts, with the steps at which the job restarted."""

    points: list[Point]
    restarts: list[int]


@dataclass(frozen=True)
class Attempt:
    """One attempt in a report: its state, stage times, cost and metrics."""

    record: JobRecord
    # waiting, running, finishing (its runner is done), preempted, moved (to another accelerator or
    # memory size), success, failed or stopped.
    state: str
    reason: str
    # Why it ended without success, if it has.
    cause: Cause | None
    spans: list[Span]
    # When it held its nodes, or ran on the local machine.
    held_from: float
    held_until: float
    activity: Activity
    final_summary: FinalSummary

    @property
    def is_settled(self) -> bool:
        return self.state not in ("waiting", "running", "finishing")

    @property
    def held_hours(self) -> float:
        """For how long it held a cluster's nodes."""
        is_free = self.record.is_local or self.record.origin
        return 0.0 if is_free else (self.held_until - self.held_from) / 3600

    @property
    def chip_hours(self) -> float:
        return self.record.chips * self.held_hours


@dataclass(frozen=True)
class Report:
    """A job's attempts, and its metrics by name."""

    # Oldest first.
    attempts: list[Attempt]
    metrics: dict[str, Line]

    @property
    def last(self) -> Attempt:
        return self.attempts[-1]

    @property
    def chip_hours(self) -> float:
        return sum(attempt.chip_hours for attempt in self.attempts)

    @property
    def last_values(self) -> dict[str, float]:
        return {name: line.points[-1][1] for name, line in self.metrics.items()}


def seconds_by_stage(attempts: list[Attempt]) -> dict[Stage, float]:
    """Return the total seconds that the attempts spent in each stage, in stage order."""
    totals: dict[Stage, float] = defaultdict(float)
    for attempt in attempts:
        for span in attempt.spans:
            totals[span.stage] += span.seconds
    return {stage: totals[stage] for stage in Stage if stage in totals}


async def save_final_summary(job: Job, record: JobRecord, failure: Failure | None) -> None:
    """Store the list of a finished job's outputs, and its masked failure, for the report."""
    listed = None
    if job.backend.capabilities.may_open(record.output_uri):
        with suppress(KineticError):  # The job may have access that Airflow lacks.
            outputs = job.stores.open(record.output_uri)
            listed = await in_thread(outputs.list, "", MAX_OUTPUTS + 1)
    shown = listed and without_folders(dict(sorted(listed.items())[:MAX_OUTPUTS]))
    has_more = len(listed or ()) > MAX_OUTPUTS
    final_summary = FinalSummary(failure=failure, outputs=shown, has_more_outputs=has_more)
    await in_thread(job.files.write_final_summary, record.attempt, final_summary)


async def report(files: JobFiles, latest: JobRecord) -> Report:
    """Read the report of a job's last ``MAX_ATTEMPTS`` attempts, up to ``latest``."""
    records = await records_up_to(files, latest)
    attempts = await asyncio.gather(*(read_attempt(files, record) for record in records))
    return Report(attempts, await in_thread(_metric_lines, attempts))


async def records_up_to(files: JobFiles, latest: JobRecord) -> list[JobRecord]:
    """Return the records of a job's last ``MAX_ATTEMPTS`` attempts, oldest first."""
    numbers = range(max(1, latest.attempt - MAX_ATTEMPTS + 1), latest.attempt)
    earlier = await asyncio.gather(*(in_thread(files.record, number) for number in numbers))
    return list(filter(None, (*earlier, latest)))


async def read_attempt(files: JobFiles, record: JobRecord) -> Attempt:
    outcome, scheduling_status, activity, final_summary = await asyncio.gather(
        in_thread(files.outcome, record.attempt),
        in_thread(files.scheduling_status, record.attempt),
        in_thread(files.activity, record.attempt, record.hosts),
        in_thread(files.final_summary, record.attempt),
    )
    now = time.time()
    if outcome is None and record.hosts > 1 and Stage.OVER in activity.stages:
        # Nobody may be watching a job that has ended, and its time must not run on.
        reads = (in_thread(files.result, record.attempt, host) for host in range(record.hosts))
        now = hosts_ended_at(await asyncio.gather(*reads)) or now
    attempt = describe(record, outcome, scheduling_status, activity, now)
    return dataclasses.replace(attempt, final_summary=final_summary)


def describe(
    record: JobRecord,
    outcome: Result | None,
    scheduling: SchedulingStatus,
    activity: Activity,
    now: float,
) -> Attempt:
    """Work out an attempt's state, stage times and chip hours from its stored documents."""
    runner_stages = {stage: activity.stages[stage] for stage in Stage if stage in activity.stages}
    # A runner stores nothing until its packages are installed. Until then, use the watcher's time.
    started_at = runner_stages.pop(Stage.INSTALL, scheduling.running_at)
    over_at = runner_stages.pop(Stage.OVER, 0.0)
    end = over_at or (outcome and outcome.ended_at) or now
    if activity.saved_at:  # The runner may have died long before a watcher noticed.
        end = min(end, activity.saved_at + 2 * HEARTBEAT_INTERVAL)
    if over_at and record.hosts > 1:
        # The stages are host 0's. While any other host goes on, the job runs and holds its nodes.
        all_ended_at = (outcome.hosts_ended_at or outcome.ended_at) if outcome else now
        extra = max(0, all_ended_at - over_at)
        end += extra
        if Stage.UPLOAD in runner_stages:
            runner_stages[Stage.UPLOAD] += extra
    is_building = bool(record.build and not (scheduling.built_at or started_at))
    starts = [(Stage.IMAGE if record.build else Stage.QUEUE, record.submitted_at)]
    starts += [(Stage.QUEUE, scheduling.built_at), (Stage.IMAGE, scheduling.placed_at)]
    starts += [(Stage.INSTALL, started_at), *runner_stages.items()]
    starts = [(stage, at) for stage, at in starts if at]
    # Keep the times in order: they come from several clocks, and Kubernetes rounds its own down.
    times = list(itertools.accumulate([*(at for _, at in starts), end], max))
    spans = [
        Span(stage, at, until - at)
        for (stage, _), (at, until) in zip(starts, itertools.pairwise(times), strict=True)
    ]
    held_from = max(times[0], scheduling.placed_at or started_at or times[-1])
    if outcome:
        state = state_of(record, outcome)
        # A failure may quote a secret, so it is shown only from the masked final summary.
        reason = outcome.failure.message if outcome.failure and state != "failed" else ""
        if state == "moved" and outcome.failure and outcome.failure.cause is Cause.MEMORY:
            reason = "It ran out of memory."
    elif started_at:
        state = "finishing" if over_at and record.hosts == 1 else "running"
        reason = scheduling.reason
    else:
        state = "waiting"
        reason = "Waiting for its image to be built" if is_building else scheduling.reason
    cause = outcome.failure.cause if outcome and outcome.failure else None
    return Attempt(
        record, state, reason, cause, spans, held_from, times[-1], activity, FinalSummary()
    )


def rehearsal_note(record: JobRecord) -> str:
    """Return a sentence for a job that was rehearsed on the local machine, or else ''."""
    if not record.is_local or record.accelerator == "cpu" or record.origin:
        return ""
    asked, kind = record.accelerator, record.accelerator[:3].upper()
    if record.device == "gpu":
        return f"A rehearsal of {asked}, on the local machine's own GPU."
    if record.device is None and kind == "GPU":
        return f"A rehearsal of {asked} on the local machine."
    return f"No {kind} was used: this was a rehearsal of {asked} on the local machine's CPU."


def _metric_lines(attempts: list[Attempt]) -> dict[str, Line]:
    """Join each metric's curves from all attempts into one line."""
    activities = [attempt.activity for attempt in attempts]
    names = [name for activity in activities for name, points in activity.curves.items() if points]
    lines = {}
    for name in dict.fromkeys(names):
        parts = ((a.curves.get(name, []), a.restored.get(name, -1)) for a in activities)
        line = Line(*curves.joined(parts))
        if attempts[-1].state == "success":
            line = _trim_to_last_step(line, name, activities[-1])
        if line.points:
            lines[name] = line
    return lines


def _trim_to_last_step(line: Line, name: str, activity: Activity) -> Line:
    """Drop the points past the last step that the successful attempt logged or restored.

    Only a failed attempt can have logged them.
    """
    own_steps = [step for step, _ in activity.curves.get(name, [])]
    last = max([activity.restored.get(name, -1), *own_steps])
    points = [point for point in line.points if point[0] <= last]
    return Line(points, [step for step in line.restarts if step <= last])
