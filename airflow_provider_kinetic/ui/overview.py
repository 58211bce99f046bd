"""The Kinetic page's JSON: live jobs and a period's totals, of the DAGs that one person may see."""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, tzinfo
from typing import Any

from airflow_provider_kinetic.core.monitor.observer import FINAL_STATES
from airflow_provider_kinetic.core.reports import account, cost
from airflow_provider_kinetic.sweeper.database import Claim, TaskKey
from airflow_provider_kinetic.ui.job_stores import JobStore, JobStores, LiveJob

MAX_DAYS = 90
_stores = JobStores()


def of_viewer(may_see: Callable[[str], bool], days: int, zone: tzinfo) -> dict[str, Any]:
    """Return what was last read, at once, and start reading again if it is time."""
    _stores.reading.refresh()
    is_loading = _stores.reading.is_outdated
    today = datetime.now(zone).date()
    dates = [today + timedelta(days=number) for number in range(1 - days, 2)]
    midnights = tuple(datetime.combine(each, time(), zone).timestamp() for each in dates)
    stores = tuple(_stores.stores.values())

    def connections(claims: list[Claim]) -> set[str]:
        return {claim.pointer.conn_id for claim in claims if may_see(claim.task.dag_id)}

    # An error's own text could name another DAG's job, so only the log has it.
    failed = connections([c for c in _stores.unreadable if c.saved_at.timestamp() > midnights[0]])
    pending, jobs = set(), []
    for store in stores:
        if not (names := connections([use.claim for use in store.uses])):
            continue
        store.refresh_period(midnights[0])
        readings = (store.live_reading, store.period_reading)
        if any(each.has_failed for each in readings):
            failed |= names
        elif any(each.is_outdated for each in readings) or store.since > midnights[0]:
            pending |= names
        rows = _live_rows(store, store.live_reading.read_at)
        tasks = (use.claim.task for use in store.live_uses)
        jobs += [rows[task] for task in tasks if task in rows and may_see(task.dag_id)]
    usage = _usage(stores, midnights, tuple(store.period_reading.read_at for store in stores))
    return {
        "is_loading": is_loading,
        "pending": sorted(pending),
        "failed": sorted(failed),
        "jobs": jobs,
        "days": list(map(date.isoformat, dates[:-1])),
        "usage": [row for row in usage if may_see(row["dag_id"])],
        "parts": account.LABELS,
    }


@functools.lru_cache(64)
def _live_rows(store: JobStore, _read_at: float) -> dict[TaskKey, dict[str, Any]]:
    """Return the row of each job that has not ended. Viewers share them until the next reading."""
    jobs = store.live_jobs.items()
    return {key: _live_row(job) for key, job in jobs if job.attempts[-1].state not in FINAL_STATES}


def _live_row(job: LiveJob) -> dict[str, Any]:
    task, last = job.use.claim.task, job.attempts[-1]
    record, progress = last.record, job.resources.progress(last.record)
    busy, idle_note = job.resources.lately()
    state, reason = last.state, last.reason
    if progress and progress.is_stalled:
        state, reason = "stalled", "It shows no metric, commit or output."
    elif progress and idle_note:
        state, reason = "idle", idle_note
    estimate = cost.estimate(job.attempts, job.use.prices)
    return {
        "dag_id": task.dag_id,
        "run_id": task.run_id,
        "task_id": task.task_id,
        "map_index": int(task.position.rpartition("/")[2]),
        "state": state,
        "reason": reason,
        "attempt": record.attempt,
        "stage": last.spans[-1].stage,
        "accelerator": cost.spender(record).accelerator,
        "is_local": record.is_local,
        "submitted_at": record.submitted_at,
        "utilisation": busy,
        "progress_at": progress and progress.at,
        "cost": estimate and estimate.amount,
        "currency": job.use.prices.currency,
    }


@functools.lru_cache(8)
def _usage(
    stores: tuple[JobStore, ...], midnights: tuple[float, ...], _read_at: object
) -> list[dict[str, Any]]:
    """Return the totals by day, DAG and accelerator. Viewers share them until a store is read."""
    totals: dict[tuple[int, str, str, str], cost.Total] = defaultdict(cost.Total)
    counted = set()
    for store in stores:
        by_task = {(use.claim.task.dag_id, use.claim.task.task_id): use for use in store.uses}
        by_dag = {use.claim.task.dag_id: use for use in store.uses}
        for attempts in filter(None, store.period):
            for attempt, parts in zip(attempts, account.of_each(attempts), strict=True):
                record = attempt.record
                dag, task, accelerator = cost.spender(record)
                # Not a script's job, nor one that names a DAG which does not use this store.
                use = "dag_id" in record.owner and (by_task.get((dag, task)) or by_dag.get(dag))
                # Two connections may lead to one store.
                if not use or (name := (dag, record.job_id, record.attempt)) in counted:
                    continue
                counted.add(name)
                first = max(0, bisect.bisect(midnights, attempt.held_from) - 1)
                for day in range(first, bisect.bisect(midnights[:-1], attempt.held_until)):
                    total = totals[day, dag, accelerator, use.prices.currency]
                    total.add(attempt, parts, use.prices, midnights[day], midnights[day + 1])
    return [
        {"day": day, "dag_id": dag, "accelerator": accelerator, "currency": currency}
        | {"hours": each.hours, "chip_hours": each.chip_hours, "cost": each.cost}
        | {"parts": each.parts}
        for (day, dag, accelerator, currency), each in totals.items()
        if each.hours
    ]
