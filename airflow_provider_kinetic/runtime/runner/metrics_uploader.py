"""Uploads a running job's stage times and metrics to the store."""

from __future__ import annotations

import json
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.curves import Curve, Point, to_json_number
from airflow_provider_kinetic.runtime.contract.protocol import Activity, Points, Stage
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

# The shortest time between uploads of the stages and downsampled curves, in seconds.
SAVE_INTERVAL = 2.0
# Seconds between uploads of the raw points. They are not shown live, so fewer objects will do.
POINTS_INTERVAL = 60.0
# The number of raw points that fills one stored object.
CHUNK_POINTS = 50_000
# Upload rate limit for the curves: a job with many long curves saves them less often.
_MAX_BYTES_PER_SECOND = 100_000


class MetricsUploader:
    """Uploads stage times and metrics. Only host 0 writes.

    It reads the points that ``log_metrics()`` appends to the spool file, and stores them both raw
    and as downsampled curves.
    """

    def __init__(self, files: JobFiles, attempt: int, host: int, spool: Path) -> None:
        self._files = files
        self._attempt = attempt
        self._is_writer = host == 0
        self._spool = spool
        self._read_bytes = 0
        self._lock = threading.Lock()
        self._stages: dict[Stage, float] = {}
        self._curves: dict[str, Curve] = defaultdict(Curve)
        self._unsaved: dict[str, list[tuple[int, float | str, float]]] = defaultdict(list)
        self._saved_chunks = 0
        # The stage count, spool offset and heartbeat period at the last upload of the curves.
        self._saved_state = (0, 0, 0.0)
        self._save_interval = SAVE_INTERVAL
        # The last point of each metric, from which a point without a step is numbered.
        self._latest: dict[str, Point] = {}
        self._restored_steps: dict[str, int] = {}

    def resume(self, steps: dict[str, int], values: dict[str, float | str]) -> None:
        """Continue from a commit's last points. Format version 1 has steps but no values."""
        with self._lock:
            self._restored_steps = dict(steps)
            self._latest = {name: (steps[name], float(values.get(name, "nan"))) for name in steps}
            for name in steps.keys() & values.keys():
                self._curves[name].add(*self._latest[name])

    def enter(self, stage: Stage) -> None:
        """Record the current time as the start of a stage, unless it has already started."""
        # Build a new dict, because the upload thread may be reading the current one.
        self._stages = {stage: time.time()} | self._stages

    def start(self) -> None:
        """Start uploading periodically in a background thread."""
        threading.Thread(target=self._save_periodically, daemon=True).start()

    def save(self, *, with_points: bool = True) -> dict[str, Point]:
        """Upload everything logged so far, and return the last point of each metric.

        On hosts other than host 0, this does nothing and returns no points.

        :param with_points: If False, upload raw points only in full chunks.
        """
        if not self._is_writer:
            return {}
        with self._lock:
            # One chunk at a time, so that points stay on disk during a store outage.
            while self._read_chunk():
                self._save_points()
            if with_points and self._unsaved:
                self._save_points()
            stages, now = self._stages, time.time()
            state = (len(stages), self._read_bytes, now // protocol.HEARTBEAT_INTERVAL)
            if state != self._saved_state:
                curves = {name: curve.points() for name, curve in self._curves.items()}
                data = Activity(
                    stages=stages, curves=curves, restored=self._restored_steps, saved_at=now
                ).to_json()
                self._files.store.write(self._files.activity_key(self._attempt), data)
                self._saved_state = state
                self._save_interval = max(SAVE_INTERVAL, len(data) / _MAX_BYTES_PER_SECOND)
            return dict(self._latest)

    def last_points(self) -> dict[str, Point]:
        """Return the last point of each metric, on any host.

        Hosts other than host 0 read the points from the store, so theirs may be a few seconds old.
        """
        if self._is_writer:
            return self.save()
        curves = self._files.activity(self._attempt).curves
        return self._latest | {name: points[-1] for name, points in curves.items() if points}

    def logged_points(self) -> dict[str, Point]:
        """Return the last point of each metric so far, with no upload. Only host 0 has any."""
        if not self._is_writer:
            return {}
        with self._lock, suppress(FileNotFoundError), self._spool.open("rb") as file:
            latest = dict(self._latest)
            file.seek(self._read_bytes)
            for line in file:
                with suppress(ValueError, TypeError):
                    step, _, values = json.loads(line.decode())
                    latest |= {name: _point(latest, name, step, values[name]) for name in values}
            return latest
        return dict(self._latest)

    def _read_chunk(self) -> bool:
        """Read new points from the spool file, and return whether they fill a chunk."""
        room = CHUNK_POINTS - sum(map(len, self._unsaved.values()))
        with suppress(FileNotFoundError), self._spool.open("rb") as file:
            file.seek(self._read_bytes)
            for line in file:
                if room <= 0 or not line.endswith(b"\n"):  # The last line may be half-written.
                    break
                self._read_bytes += len(line)
                with suppress(ValueError, TypeError):  # A full disk can leave a corrupt line.
                    room -= self._add_points(*json.loads(line.decode()))
        return room <= 0

    def _add_points(self, given_step: int | None, at: float, values: dict[str, float]) -> int:
        """Add the points of one ``log_metrics()`` call, and return how many there are."""
        for name, value in values.items():
            self._latest[name] = step, _ = _point(self._latest, name, given_step, value)
            self._curves[name].add(step, value)
            self._unsaved[name].append((step, to_json_number(value), at))
        return len(values)

    def _save_points(self) -> None:
        key = self._files.points_key(self._attempt, self._saved_chunks)
        self._files.store.write(key, Points(metrics=self._unsaved).to_json())
        self._saved_chunks += 1
        self._unsaved.clear()

    def _save_periodically(self) -> None:
        due_at = time.monotonic() + POINTS_INTERVAL
        while True:
            time.sleep(self._save_interval)
            is_due = time.monotonic() > due_at
            if is_due:
                due_at = time.monotonic() + POINTS_INTERVAL
            with suppress(KineticError):
                self.save(with_points=is_due)


def _point(latest: dict[str, Point], name: str, step: int | None, value: float) -> Point:
    """Return a metric's next point. With no step, it comes one after the last."""
    if step is None:
        step = latest[name][0] + 1 if name in latest else 0
    return step, value
