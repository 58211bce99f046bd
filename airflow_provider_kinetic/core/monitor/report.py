"""The story of a job, from the store alone: its attempts, times, cost, curves and outputs."""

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
from airflow_provider_kinetic.core.monitor.outcome import state_of
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract import curves
from airflow_provider_kinetic.runtime.contract.curves import Point
from airflow_provider_kinetic.runtime.contract.protocol import (
    HEARTBEAT_INTERVAL,
    Activity,
    Failure,
    FinalSummary,
    JobRecord,
    Result,
    SchedulingStatus,
    Stage,
)
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.stores import is_bucket_uri

MAX_OUTPUTS = 1000
MAX_ATTEMPTS = 100


class Span(NamedTuple):
    stage: Stage
    began_at: float
    seconds: float


class Line(NamedTuple):
    points: list[Point]
    restarts: list[int]


@dataclass(frozen=True)
class Attempt:
    record: JobRecord
    # waiting, running, finishing (its runner is done), preempted, success, failed or stopped.
    state: str
    reason: str
    spans: list[Span]
    chip_hours: float
    activity: Activity
    final_summary: FinalSummary


@dataclass(frozen=True)
class Report:
    # The oldest first.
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
    totals: dict[Stage, float] = defaultdict(float)
    for span in (span for attempt in attempts for span in attempt.spans):
        totals[span.stage] += span.seconds
    return {stage: totals[stage] for stage in Stage if stage in totals}


async def save_final_summary(job: Job, record: JobRecord, failure: Failure | None) -> None:
    """Leave an ended job's outputs, and its failure as users may see it, for its report."""
    listed = None
    # A pod can write its record, and must not have this machine's own folders listed.
    if is_bucket_uri(record.output_uri) or job.backend.capabilities.shares_worker_files:
        with suppress(KineticError):  # The job may be allowed what Airflow is not.
            outputs = job.stores.open(record.output_uri)
            listed = await in_thread(outputs.list, "", MAX_OUTPUTS + 1)
    shown = listed and dict(sorted(listed.items())[:MAX_OUTPUTS])
    final_summary = FinalSummary(failure=failure, outputs=shown, has_more_outputs=shown != listed)
    await in_thread(job.files.write_final_summary, record.attempt, final_summary)


async def report(files: JobFiles, latest: JobRecord) -> Report:
    numbers = range(max(1, latest.attempt - MAX_ATTEMPTS + 1), latest.attempt)
    earlier = await asyncio.gather(*(in_thread(files.record, number) for number in numbers))
    attempts = await asyncio.gather(*(_read(files, each) for each in (*earlier, latest) if each))
    return Report(attempts, await in_thread(_lines, attempts))


async def _read(files: JobFiles, record: JobRecord) -> Attempt:
    outcome, scheduling_status, activity, final_summary = await asyncio.gather(
        in_thread(files.outcome, record.attempt),
        in_thread(files.scheduling_status, record.attempt),
        in_thread(files.activity, record.attempt),
        in_thread(files.final_summary, record.attempt),
    )
    attempt = describe(record, outcome, scheduling_status, activity, time.time())
    return dataclasses.replace(attempt, final_summary=final_summary)


def describe(
    record: JobRecord,
    outcome: Result | None,
    seen: SchedulingStatus,
    activity: Activity,
    now: float,
) -> Attempt:
    own = {stage: activity.stages[stage] for stage in Stage if stage in activity.stages}
    # A runner can store nothing until it has installed, so at first only the watcher knows.
    started_at = own.pop(Stage.INSTALL, seen.running_at)
    ended_at = own.pop(Stage.OVER, 0.0)
    is_building = bool(record.build and not (seen.built_at or started_at))
    marks = [(Stage.IMAGE if record.build else Stage.QUEUE, record.submitted_at)]
    marks += [(Stage.QUEUE, seen.built_at), (Stage.IMAGE, seen.placed_at)]
    marks += [(Stage.INSTALL, started_at), *own.items()]
    marks = [(stage, at) for stage, at in marks if at]
    end = ended_at or (outcome and outcome.ended_at) or now
    if activity.saved_at:  # It may have died long before anyone looked.
        end = min(end, activity.saved_at + 2 * HEARTBEAT_INTERVAL)
    # They come from several clocks, and Kubernetes rounds its own down.
    times = list(itertools.accumulate([*(at for _, at in marks), end], max))
    spans = [
        Span(stage, at, until - at)
        for (stage, _), (at, until) in zip(marks, itertools.pairwise(times), strict=True)
    ]
    held_from = max(times[0], seen.placed_at or started_at or times[-1])
    if outcome:
        state = state_of(record, outcome)
        # A failure may quote a secret, so it is told only from the worker's ending.
        reason = outcome.failure.message if outcome.failure and state != "failed" else ""
    elif started_at:
        state, reason = "finishing" if ended_at else "running", seen.reason
    else:
        state = "waiting"
        reason = "Waiting for its image to be built" if is_building else seen.reason
    chip_hours = record.chips * (times[-1] - held_from) / 3600
    return Attempt(record, state, reason, spans, chip_hours, activity, FinalSummary())


def _lines(attempts: list[Attempt]) -> dict[str, Line]:
    all_told = [attempt.activity for attempt in attempts]
    names = dict.fromkeys(name for told in all_told for name in told.curves if told.curves[name])
    lines = {}
    for name in names:
        parts = ((told.curves.get(name, []), told.restored.get(name, -1)) for told in all_told)
        line = Line(*curves.joined(parts))
        if attempts[-1].state == "success":
            line = _as_far_as_reached(line, name, all_told[-1])
        if line.points:
            lines[name] = line
    return lines


def _as_far_as_reached(line: Line, name: str, activity: Activity) -> Line:
    """Drop what only a failed attempt logged: all past what this one logged or restored."""
    own_steps = [step for step, _ in activity.curves.get(name, [])]
    last = max([activity.restored.get(name, -1), *own_steps])
    points = [point for point in line.points if point[0] <= last]
    return Line(points, [step for step in line.restarts if step <= last])
