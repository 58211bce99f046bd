"""A worker's heartbeat, and what it knows of the other workers' from theirs."""

from __future__ import annotations

import threading
import time
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from airflow_provider_kinetic.runtime.contract import shards
from airflow_provider_kinetic.runtime.contract.shards import WorkerState
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

INTERVAL = 5.0
# Seconds without a heartbeat after which a worker's leases have expired.
TIMEOUT = 30.0


class Liveness(Enum):
    """What has become of a worker."""

    ALIVE = auto()
    # Its next heartbeat has yet to be seen.
    UNKNOWN = auto()
    # It said that it was stopping, as after a preemption's notice.
    ENDED = auto()
    LOST = auto()


class Heartbeat:
    """Stores a worker's state, which renews all its leases, and watches the others'.

    No two clocks are compared. A worker is lost once this one has watched its state stay the same
    for ``TIMEOUT``, so an outage of the store expires no lease.
    """

    def __init__(self, files: JobFiles, attempt: int, number: int) -> None:
        self.state = WorkerState(started_at=time.time(), saved_at=time.time())
        self._files, self._attempt = files, attempt
        self._key = shards.worker_key(files, attempt, number)
        self._state_lock, self._store_lock = threading.Lock(), threading.Lock()
        # For each file of the workers: its version, for how long, and whether it has ever changed.
        self._seen: dict[str, tuple[str, float, bool]] = {}
        self._looked_at = time.monotonic()

    def claim(self) -> bool:
        """Store the first heartbeat. Return False if another worker has had this number."""
        first = self.state.to_json()
        return self._files.create_or_read(self._key, first) == first

    def update(self, **fields: Any) -> None:
        with self._state_lock:
            self.state = replace(self.state, **fields)

    def add(self, **amounts: float) -> None:
        with self._state_lock:
            sums = {name: getattr(self.state, name) + more for name, more in amounts.items()}
            self.state = replace(self.state, **sums)

    def save(self) -> None:
        with self._store_lock:
            self.update(saved_at=time.time())
            self._files.store.write(self._key, self.state.to_json())

    def end(self) -> None:
        """Give up every lease."""
        self.update(is_mapping=False, has_ended=True)
        self.save()
        self._files.store.write(f"{self._key}.ended", b"")

    def look(self) -> None:
        """Read the other workers' heartbeats, with one request."""
        with self._store_lock:
            found = list(self._files.store.scan(shards.workers_prefix(self._files, self._attempt)))
            elapsed = min(time.monotonic() - self._looked_at, INTERVAL)
            self._looked_at = time.monotonic()
            for info in found:
                version, silence, has_changed = self._seen.get(info.key, (None, 0.0, False))
                if version == info.version:
                    self._seen[info.key] = info.version, silence + elapsed, has_changed
                else:
                    self._seen[info.key] = info.version, 0.0, version is not None

    def liveness(self, number: int) -> Liveness:
        key = shards.worker_key(self._files, self._attempt, number)
        _, silence, has_changed = self._seen.get(key, ("", 0.0, False))
        if f"{key}.ended" in self._seen:
            return Liveness.ENDED
        if silence >= TIMEOUT:
            return Liveness.LOST
        return Liveness.ALIVE if has_changed and silence < INTERVAL else Liveness.UNKNOWN
