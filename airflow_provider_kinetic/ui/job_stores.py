"""The stores that tasks have used, and what was last read from each for the Kinetic page.

An XCom, which users can edit, only names a connection and a job. The store is the connection's,
and a job counts only for the DAG that its own record names.
"""

from __future__ import annotations

import functools
import math
import re
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from airflow_provider_kinetic.airflow_support.credentials import cached_client
from airflow_provider_kinetic.airflow_support.server_names import team_of
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.config.connection import ConnectionConfig, Site
from airflow_provider_kinetic.core.config.identity import JOB_ID
from airflow_provider_kinetic.core.config.prices import Prices
from airflow_provider_kinetic.core.reports import resources
from airflow_provider_kinetic.core.reports.period import PeriodReader, attempts_since
from airflow_provider_kinetic.core.reports.report import Attempt
from airflow_provider_kinetic.core.reports.resources import Resources
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.sweeper import database
from airflow_provider_kinetic.sweeper.database import Claim, TaskKey
from airflow_provider_kinetic.ui.background import Reading, paced, warn_once

# How far back a task's start is looked for, and by how much two looks overlap.
_HISTORY, _OVERLAP = timedelta(days=120), timedelta(minutes=5)


class Use(NamedTuple):
    """A task's use of a connection, with the connection's present prices."""

    claim: Claim
    prices: Prices


class LiveJob(NamedTuple):
    """The job of a task that has not ended."""

    use: Use
    attempts: list[Attempt]
    resources: Resources


class JobStore:
    """One store, under one set of credentials."""

    def __init__(self, site: Site) -> None:
        # The last use by each task, oldest first, and the uses by tasks that have not ended.
        self.uses: list[Use] = []
        self.live_uses: list[Use] = []
        self.live_jobs: dict[TaskKey, LiveJob] = {}
        # Each job's attempts since a time, which is the earliest that anyone has asked for.
        self.period: list[list[Attempt]] = []
        self.since = self._wanted_since = math.inf
        self.live_reading = Reading(lambda: run_blocking(self._read_live_jobs()), pause=2)
        self.period_reading = Reading(self._read_period, pause=20)
        self._reader = PeriodReader(cached_client(site).store, warn_once, paced)

    def refresh_period(self, since: float) -> None:
        oldest = (datetime.now(UTC) - _HISTORY).timestamp()
        self._wanted_since = max(min(since, self._wanted_since), oldest)
        self.period_reading.refresh(is_urgent=since < self.since)

    def _read_period(self) -> None:
        since = self._wanted_since
        self.period = run_blocking(self._reader.read(since))
        self.since = since

    async def _read_live_jobs(self) -> None:
        jobs = await paced(map(self._read_live_job, self.live_uses))
        self.live_jobs = {job.use.claim.task: job for job in jobs if job}

    async def _read_live_job(self, use: Use) -> LiveJob | None:
        task, files = use.claim.task, JobFiles(self._reader.store, use.claim.pointer.job_id)
        last = self.live_jobs.get(task)
        known = last.attempts if last and last.use.claim == use.claim else []
        attempts = await attempts_since(files, 0, warn_once, known)
        if not attempts or TaskKey.of(attempts[-1].record.owner) != task:
            return None
        running = [attempts[-1].record] if attempts[-1].state == "running" else []
        return LiveJob(use, attempts, await resources.read(files, running))


class JobStores:
    """Finds the stores by the XComs of tasks, as Airflow cannot list a secrets backend."""

    def __init__(self) -> None:
        self.stores: dict[object, JobStore] = {}
        # The claims whose connection is missing or wrong.
        self.unreadable: list[Claim] = []
        self.reading = Reading(self._read, pause=2)
        self._claims: dict[object, Claim] = {}
        self._live: dict[TaskKey, Claim] = {}
        self._looked_at = datetime.now(UTC) - _HISTORY

    def _read(self) -> None:
        self._read_claims()
        stores: dict[object, JobStore] = {}
        uses: dict[JobStore, list[Use]] = {}
        unreadable, team_of_dag = [], functools.cache(team_of)
        connections: dict[object, ConnectionConfig | None] = {}
        claims = {id(each): each for each in (*self._claims.values(), *self._live.values())}
        for claim in sorted(claims.values(), key=lambda claim: claim.saved_at):
            team = team_of_dag(claim.task.dag_id)
            if (name := (team, claim.pointer.address)) not in connections:
                connections[name] = _read_connection(claim, team)
            if (conn := connections[name]) is None:
                unreadable.append(claim)
                continue
            site = conn.site
            access = (site.aws_conn_id, site.s3_endpoint, site.gcp_conn_id, site.storage_emulator)
            if (key := (site.store, team, access)) not in stores:
                stores[key] = self.stores.get(key) or JobStore(site)
            uses.setdefault(stores[key], []).append(Use(claim, conn.prices))
        for store, own in uses.items():
            store.uses = own
            store.live_uses = [use for use in own if self._live.get(use.claim.task) is use.claim]
            store.live_reading.refresh()
        self.stores, self.unreadable = stores, unreadable

    def _read_claims(self) -> None:
        now, since = datetime.now(UTC), self._looked_at - _OVERLAP
        for claim in database.claims_of(database.active_since(since), since):
            if re.fullmatch(JOB_ID, claim.pointer.job_id):
                self._claims[claim.task.dag_id, claim.task.task_id, claim.pointer.address] = claim
                self._live[claim.task] = claim
        self._looked_at = now
        unfinished = database.unfinished_tasks({task.dag_id for task in self._live})
        self._live = {task: c for task, c in self._live.items() if c.is_awaited(unfinished)}


def _read_connection(claim: Claim, team: str | None) -> ConnectionConfig | None:
    try:
        conn = claim.pointer.read_connection(team)
        cached_client(conn.site)
    except Exception as error:  # One DAG's XCom or connection must not hide the other DAGs.
        warn_once(f"Skipping the connection of {claim.task.dag_id}: {error}")
        return None
    return conn
