"""Divides the time for which a job held its nodes into parts, by its own timekeeping."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from enum import StrEnum

from airflow_provider_kinetic.core.reports.report import Attempt, lifetime
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Stage, Timesheet


class Part(StrEnum):
    """What paid time was spent on. The values name the columns of ``usage``."""

    SET_UP = "set_up"
    RESTORING = "restoring"
    SAVING = "saving"
    # A worker's time in ``map`` that no finished call of the function accounts for.
    WAITING = "waiting"
    PREEMPTED = "preempted"
    FAILED = "failed"
    # The function's time under a release that kept no timesheet.
    UNRECORDED = "unrecorded"
    USEFUL = "useful"


# Seconds for each part.
Account = dict[Part, float]

LABELS = {
    Part.SET_UP: "set-up",
    Part.RESTORING: "restoring",
    Part.SAVING: "blocked in saves",
    Part.WAITING: "between shards or on unfinished ones",
    Part.PREEMPTED: "lost to preemptions",
    Part.FAILED: "lost to failures and stops",
    Part.UNRECORDED: "not recorded",
    Part.USEFUL: "useful work",
}


def of_job(attempts: Sequence[Attempt]) -> Account:
    return total(of_each(attempts))


def of_each(attempts: Sequence[Attempt]) -> list[Account]:
    """Return the account of each of a job's last attempts, which are given oldest first."""
    return [_of_attempt(each, attempts[index + 1 :]) for index, each in enumerate(attempts)]


def total(accounts: Iterable[Account]) -> Account:
    summed = dict.fromkeys(Part, 0.0)
    for account in accounts:
        for part, seconds in account.items():
            summed[part] += seconds
    return summed


def shown(account: Account) -> Account:
    """Return an account without the parts that few jobs have, unless it has them."""
    rare = (Part.WAITING, Part.FAILED, Part.UNRECORDED)
    return {part: seconds for part, seconds in account.items() if seconds or part not in rare}


def title(attempt: Attempt) -> str:
    kind = "Machine time" if attempt.record.is_local else "Paid time"
    return f"{kind} per worker" if attempt.record.shards and attempt.record.hosts > 1 else kind


def _of_attempt(attempt: Attempt, later: Sequence[Attempt]) -> Account:
    if attempt.record.origin:
        return {}
    if attempt.record.shards:
        return _of_workers(attempt)
    start, end, stages = attempt.held_from, attempt.held_until, attempt.activity.stages
    sheet = attempt.activity.timesheet or Timesheet()
    has_run = Stage.RUN in stages
    trains_from = (sheet.first_step_at or stages[Stage.RUN]) if has_run else end
    # A restart that ended before its function began may have been downloading a commit.
    restores = sheet.restored_from is not None if has_run else attempt.record.attempt > 1
    restores_from = sheet.prepared_at if restores and sheet.prepared_at else trains_from
    # The last upload is a length and not a moment, as other hosts may train on after host 0's.
    returned_at = sheet.returned_at or stages.get(Stage.UPLOAD)
    last_upload = stages.get(Stage.OVER, end) - returned_at if returned_at else 0.0
    # Keep the times in order, as they come from several clocks.
    moments = (start, restores_from, trains_from, end - last_upload)
    _, restores_from, trains_from, trains_until = itertools.accumulate(
        (min(moment, end) for moment in moments), max
    )
    saving = min(max(0.0, sheet.saving_seconds), trains_until - trains_from)
    training = trains_until - trains_from - saving
    account = {
        Part.SET_UP: restores_from - start,
        Part.RESTORING: trains_from - restores_from,
        Part.SAVING: saving + end - trains_until,
    }
    if attempt.activity.timesheet is None:
        return account | {Part.UNRECORDED: training}
    if attempt.cause is None:
        return account | {Part.USEFUL: training}
    kept_until = _kept_until(sheet, later)
    lost = training
    if kept_until > trains_from:
        saving_since = sum(max(0.0, ended - max(at, kept_until)) for at, ended in sheet.last_saves)
        lost = min(max(0.0, trains_until - kept_until - saving_since), training)
    loss = Part.PREEMPTED if attempt.cause is Cause.PREEMPTED else Part.FAILED
    return account | {loss: lost, Part.USEFUL: training - lost}


def _of_workers(attempt: Attempt) -> Account:
    """Return the average worker's account. A finished shard is kept however the attempt ends."""
    whole = mapping = useful = 0.0
    for worker in attempt.workers:
        since_ready = worker.saved_at - worker.ready_at if worker.ready_at else 0.0
        in_map = min(max(0.0, since_ready), lifetime(worker))
        whole += lifetime(worker)
        mapping += in_map
        useful += min(max(0.0, worker.busy_seconds), in_map)
    parts = {Part.SET_UP: whole - mapping, Part.WAITING: mapping - useful, Part.USEFUL: useful}
    return {part: seconds / attempt.record.hosts for part, seconds in parts.items()}


def _kept_until(sheet: Timesheet, later: Sequence[Attempt]) -> float:
    """Return when the commit was made from which the job goes on after an attempt, or 0.

    The next attempt to run knows best, as host 0's last commit may lack another host's part.
    """
    for activity in (attempt.activity for attempt in later):
        if activity.timesheet and Stage.RUN in activity.stages:
            return activity.timesheet.restored_from or 0.0
    return sheet.committed_at
