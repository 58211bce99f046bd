"""The sweeper's main loop. It handles only jobs that this Airflow's own tasks have claimed."""

from __future__ import annotations

import asyncio
import logging
import re
import socket
import threading
import time
from datetime import UTC, datetime, timedelta

from airflow_provider_kinetic.airflow_support import secrets
from airflow_provider_kinetic.airflow_support.moved_names import conf
from airflow_provider_kinetic.core.config.identity import JOB_ID
from airflow_provider_kinetic.sweeper import database, last_sweep, orphans
from airflow_provider_kinetic.sweeper.database import Claim, TaskKey
from airflow_provider_kinetic.sweeper.last_sweep import LastSweep

log = logging.getLogger(__name__)

# Seconds between sweeps, and before the next one after an error.
SWEEP_INTERVAL = 3.0
RETRY_DELAY = 10.0
# The same while no task runs. Deleting a run deletes its claims, so this adds no more than the
# time that a scheduled task needs to submit a job.
IDLE_INTERVAL = 6.0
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
        self._saved_at = 0.0
        # The claims in the last query's result, so that overlapping queries handle each one once.
        self._last_read: set[tuple[str, datetime]] = set()
        self._claims: dict[TaskKey, Claim] = {}
        # The claims whose task no longer waits for its job. Most such jobs have already ended.
        self._orphans: list[Claim] = []
        # When each orphan was claimed whose stop is under way, or has failed.
        self._unsettled: dict[str, datetime] = {}
        # Jobs are stopped in another thread, so that no store or cluster can hold up a sweep.
        self._loop = asyncio.new_event_loop()

    def run(self) -> None:
        """Sweep forever."""
        log.info("The Kinetic sweeper has started; it stops jobs whose task no longer waits")
        secrets.use_airflows_database()  # Before Airflow 3.3, a triggerer is not so marked.
        threading.Thread(target=self._loop.run_forever, name="kinetic-stops", daemon=True).start()
        while True:
            try:
                delay = SWEEP_INTERVAL if self.sweep() else IDLE_INTERVAL
            except Exception:
                log.exception("Looking for abandoned Kinetic jobs failed, and will be tried again")
                delay = RETRY_DELAY
            time.sleep(delay)

    def sweep(self) -> bool:
        """Read new claims, and begin to stop orphaned jobs. Return False if Airflow is idle."""
        if self._is_first_sweep and (last := last_sweep.read()):
            # Users can edit a Variable, so the time may be anything.
            settled = min(max(self._read_until.timestamp(), last.settled_until), time.time())
            self._read_until = datetime.fromtimestamp(settled, UTC)
        has_tasks = self._read_claims()
        self._find_orphans()
        self._begin_stopping()
        self._is_first_sweep = False
        if time.time() > self._saved_at + last_sweep.SAVE_INTERVAL:
            self._save()
        return has_tasks or bool(self._claims)

    def _read_claims(self) -> bool:
        """Read the new claims, and return whether any task has run lately or is about to."""
        now, since = datetime.now(UTC), self._read_until - _OVERLAP
        heartbeat = conf.getfloat("workers", "min_heartbeat_interval", fallback=5)
        tasks = database.active_since(since - timedelta(seconds=heartbeat))
        claims = database.claims_of(tasks, since)
        for claim in claims:
            if (claim.pointer.job_id, claim.saved_at) not in self._last_read:
                previous = self._claims.get(claim.task)
                if previous and previous.pointer.job_id != claim.pointer.job_id:
                    self._orphans.append(previous)
                self._claims[claim.task] = claim
        self._last_read = {(claim.pointer.job_id, claim.saved_at) for claim in claims}
        self._read_until = now
        return bool(tasks)

    def _find_orphans(self) -> None:
        if not self._claims:
            return
        unfinished = database.unfinished_tasks({task.dag_id for task in self._claims})
        for task, claim in list(self._claims.items()):
            if not claim.is_awaited(unfinished):
                self._orphans.append(self._claims.pop(task))

    def _begin_stopping(self) -> None:
        if found := [each for each in self._orphans if re.fullmatch(JOB_ID, each.pointer.job_id)]:
            backlog = self._backlog(found) if self._is_first_sweep else set()
            self._unsettled.update({claim.pointer.job_id: claim.saved_at for claim in found})
            self._loop.call_soon_threadsafe(orphans.begin_stopping, found, backlog, self._settle)
        self._orphans = []

    def _settle(self, claim: Claim) -> None:
        self._unsettled.pop(claim.pointer.job_id, None)

    def _backlog(self, claims: list[Claim]) -> set[str]:
        """Return the ids of the jobs that need nothing more, unless the backend still has them.

        A worker may still be submitting a job that it claimed shortly before, and the last
        triggerer may have been waiting for the store to record a stop.
        """
        since = self._read_until - timedelta(seconds=orphans.GIVE_UP_AFTER)
        recent = database.unsuccessful_since(since, {claim.task[:3] for claim in claims})
        return {
            claim.pointer.job_id
            for claim in claims
            if claim.saved_at < self._read_until - _OVERLAP and claim.task[:3] not in recent
        }

    def _save(self) -> None:
        self._saved_at = time.time()
        unsettled = self._unsettled.copy().values()  # The other thread removes from it.
        claimed = (claim.saved_at for claim in self._claims.values())
        oldest = min([self._read_until, *claimed, *unsettled]).timestamp()
        host = socket.gethostname()
        last_sweep.save(LastSweep(host=host, swept_at=self._saved_at, settled_until=oldest))
