"""Builds a job's report: its attempts, stage times, chip-hours and metrics."""

from __future__ import annotations

import asyncio
import dataclasses
import itertools
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.monitor import progress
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
from airflow_provider_kinetic.runtime.contract.shards import Progress, WorkerState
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
    # With ``Shards``, each worker's last heartbeat.
    workers: list[WorkerState] = field(default_factory=list)

    @property
    def is_settled(self) -> bool:
        return self.state not in ("waiting", "running", "finishing")

    @property
    def held_hours(self) -> float:
        """For how long it held a cluster's nodes, on average if its workers came and went."""
        if self.record.is_local or self.record.origin:
            return 0.0
        if self.record.shards:
            return sum(map(lifetime, self.workers)) / self.record.hosts / 3600
        return (self.held_until - self.held_from) / 3600

    @property
    def chip_hours(self) -> float:
        return self.record.chips * self.held_hours


@dataclass(frozen=True)
class Report:
    """A job's attempts, and its metrics by name."""

    # Oldest first.
    attempts: list[Attempt]
    metrics: dict[str, Line]
    shards: Progress | None = None

    @property
    def last(self) -> Attempt:
        return self.attempts[-1]

    @property
    def chip_hours(self) -> float:
        return sum(attempt.chip_hours for attempt in self.attempts)

    @property
    def last_values(self) -> dict[str, float]:
        return {name: line.points[-1][1] for name, line in self.metrics.items()}


def lifetime(worker: WorkerState) -> float:
    return max(0.0, worker.saved_at - worker.started_at)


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
    shards = await shard_progress(files, latest, attempts[-1].state)
    return Report(attempts, await in_thread(_metric_lines, attempts), shards)


async def shard_progress(files: JobFiles, record: JobRecord, state: str) -> Progress | None:
    """Return how far a job's shards are, if it has any. Only a running job has a rate."""
    if not record.shards:
        return None
    found = await progress.read(files, record)
    return found if state == "running" else dataclasses.replace(found, workers=0, rate=0.0)


def progress_json(shards: Progress) -> dict[str, Any]:
    return dataclasses.asdict(shards) | {"seconds_left": shards.seconds_left}


async def records_up_to(files: JobFiles, latest: JobRecord) -> list[JobRecord]:
    """Return the records of a job's last ``MAX_ATTEMPTS`` attempts, oldest first."""
    numbers = range(max(1, latest.attempt - MAX_ATTEMPTS + 1), latest.attempt)
    earlier = await asyncio.gather(*(in_thread(files.record, number) for number in numbers))
    return list(filter(None, (*earlier, latest)))


async def read_attempt(files: JobFiles, record: JobRecord) -> Attempt:
    # Even a lone worker's replacement stores its metrics as another host does.
    hosts = max(record.hosts, 2) if record.shards else record.hosts
    outcome, scheduling_status, activity, final_summary = await asyncio.gather(
        in_thread(files.outcome, record.attempt),
        in_thread(files.scheduling_status, record.attempt),
        in_thread(files.activity, record.attempt, hosts),
        in_thread(files.final_summary, record.attempt),
    )
    if record.shards:
        attempt = await _read_workers(files, record, outcome, scheduling_status, activity)
        return dataclasses.replace(attempt, final_summary=final_summary)
    now = time.time()
    if outcome is None and record.hosts > 1 and Stage.OVER in activity.stages:
        # Nobody may be watching a job that has ended, and its time must not run on.
        reads = (in_thread(files.result, record.attempt, host) for host in range(record.hosts))
        now = hosts_ended_at(await asyncio.gather(*reads)) or now
    attempt = describe(record, outcome, scheduling_status, activity, now)
    return dataclasses.replace(attempt, final_summary=final_summary)


async def _read_workers(
    files: JobFiles,
    record: JobRecord,
    outcome: Result | None,
    scheduling: SchedulingStatus,
    activity: Activity,
) -> Attempt:
    """Describe an attempt with ``Shards`` as one host that does whatever any worker does."""
    states = await progress.workers(files, record.attempt)
    verdict = outcome or await in_thread(files.result, record.attempt, 0)
    workers = list(states.values())
    # Only the first worker stores when its function began. Of any other, its first map() tells.
    began = [activity.stages.get(Stage.RUN), *(each.ready_at for each in workers)]
    run_at, data_at = min(filter(None, began), default=0.0), activity.stages.get(Stage.DATA, 0.0)
    times = {
        Stage.INSTALL: min((each.started_at for each in workers), default=0.0),
        Stage.DATA: min(data_at, run_at or data_at),
        Stage.RUN: run_at,
        Stage.OVER: verdict.ended_at if verdict else 0.0,
    }
    stages = {stage: at for stage, at in times.items() if at}
    saved_at = max((each.saved_at for each in workers), default=0.0)
    activity = dataclasses.replace(activity, stages=stages, saved_at=saved_at, timesheet=None)
    attempt = describe(record, outcome, scheduling, activity, time.time())
    if workers and not verdict and not progress.live_workers(states):
        reason = attempt.reason or "None of its workers is running"
        attempt = dataclasses.replace(attempt, state="waiting", reason=reason)
    return dataclasses.replace(attempt, workers=workers)


def describe(
    record: JobRecord,
    outcome: Result | None,
    scheduling: SchedulingStatus,
    activity: Activity,
    now: float,
) -> Attempt:
    """Work out an attempt's state, stage times and chip hours from its stored documents."""
    hosts = 1 if record.shards else record.hosts  # Workers have one set of stages between them.
    runner_stages = {stage: activity.stages[stage] for stage in Stage if stage in activity.stages}
    # A runner stores nothing until its packages are installed. Until then, use the watcher's time.
    started_at = runner_stages.pop(Stage.INSTALL, scheduling.running_at)
    over_at = runner_stages.pop(Stage.OVER, 0.0)
    end = over_at or (outcome and outcome.ended_at) or now
    if activity.saved_at:  # The runner may have died long before a watcher noticed.
        end = min(end, activity.saved_at + 2 * HEARTBEAT_INTERVAL)
    if over_at and hosts > 1:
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
        state = "finishing" if over_at and hosts == 1 else "running"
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
