"""The sweeper's main loop. It handles only jobs that this Airflow's own tasks have claimed."""

from __future__ import annotations

import asyncio
import logging
import re
import threading
import time
from datetime import UTC, datetime, timedelta

from airflow_provider_kinetic.airflow_support import secrets
from airflow_provider_kinetic.core.config.identity import JOB_ID
from airflow_provider_kinetic.sweeper import database, orphans
from airflow_provider_kinetic.sweeper.database import Claim, TaskKey

log = logging.getLogger(__name__)

# Seconds between sweeps, and before the next one after an error.
SWEEP_INTERVAL = 3.0
RETRY_DELAY = 10.0
# How old the claims may be that a triggerer reads when it starts.
BACKLOG = timedelta(days=30)
# How far each query reaches back before the last one. A claim is committed a little after its
# timestamp, which also comes from another machine's clock.
_OVERLAP = timedelta(minutes=1)


class Sweeper:
    """Tracks the tasks that have a job, and stops a job once its task ends or is cleared."""

    def __init__(self) -> None:
        self._is_first_sweep = True
        self._read_until = datetime.now(UTC) - BACKLOG
        # The claims in the last query's result, so that overlapping queries handle each one once.
        self._last_read: set[tuple[str, datetime]] = set()
        self._claims: dict[TaskKey, Claim] = {}
        # The claims whose task no longer waits for its job. Most such jobs have already ended.
        self._orphans: list[Claim] = []
        # Jobs are stopped in another thread, so that no store or cluster can hold up a sweep.
        self._loop = asyncio.new_event_loop()

    def run(self) -> None:
        """Sweep forever."""
        secrets.use_airflows_database()  # Before Airflow 3.3, a triggerer is not so marked.
        threading.Thread(target=self._loop.run_forever, name="kinetic-stops", daemon=True).start()
        while True:
            try:
                self.sweep()
            except Exception:
                log.exception("Looking for abandoned Kinetic jobs failed, and will be tried again")
                time.sleep(RETRY_DELAY)
            time.sleep(SWEEP_INTERVAL)

    def sweep(self) -> None:
        """Read new claims, find orphaned jobs, and begin to stop them."""
        self._read_claims()
        self._find_orphans()
        if found := [
            claim for claim in self._orphans if re.fullmatch(JOB_ID, claim.pointer.job_id)
        ]:
            backlog = self._backlog(found) if self._is_first_sweep else set()
            self._loop.call_soon_threadsafe(orphans.begin_stopping, found, backlog)
        self._orphans, self._is_first_sweep = [], False

    def _read_claims(self) -> None:
        now = datetime.now(UTC)
        claims = database.claims_since(self._read_until - _OVERLAP)
        for claim in claims:
            if (claim.pointer.job_id, claim.saved_at) not in self._last_read:
                previous = self._claims.get(claim.task)
                if previous and previous.pointer.job_id != claim.pointer.job_id:
                    self._orphans.append(previous)
                self._claims[claim.task] = claim
        self._last_read = {(claim.pointer.job_id, claim.saved_at) for claim in claims}
        self._read_until = now

    def _find_orphans(self) -> None:
        if not self._claims:
            return
        unfinished = database.unfinished_tasks({task.dag_id for task in self._claims})
        for task, claim in list(self._claims.items()):
            # Detect a clear by max_tries. A task can also have no state because its scheduler died.
            if task not in unfinished or claim.pointer.generation not in (None, unfinished[task]):
                self._orphans.append(self._claims.pop(task))

    def _backlog(self, claims: list[Claim]) -> set[str]:
        """Return the ids of the jobs that need nothing more, unless the backend still has them.

        A worker may still be submitting a job that it claimed shortly before, and the last
        triggerer may have been waiting for the store to record a stop.
        """
        since = self._read_until - timedelta(seconds=orphans.GIVE_UP_AFTER)
        recent = database.unsuccessful_since(since, {claim.task.dag_id for claim in claims})
        return {
            claim.pointer.job_id
            for claim in claims
            if claim.saved_at < self._read_until - _OVERLAP
            and (claim.task.dag_id, claim.task.run_id, claim.task.task_id) not in recent
        }
