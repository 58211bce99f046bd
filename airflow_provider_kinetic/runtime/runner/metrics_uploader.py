"""What a job is doing and what it has measured, kept in the store as it runs."""

from __future__ import annotations

import itertools
import json
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.curves import Curve, Point, to_json_number
from airflow_provider_kinetic.runtime.contract.protocol import (
    HEARTBEAT_INTERVAL,
    Activity,
    Points,
    Stage,
)
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles

SAVE_INTERVAL = 2.0
# Only the thinned curves are watched live, so the points themselves go in fewer objects.
POINTS_INTERVAL = 60.0
CHUNK_POINTS = 50_000
# A job with many long curves saves them less often.
_BYTES_A_SECOND = 100_000


class MetricsUploader:
    """Host 0 speaks for the attempt. On any other, this stores nothing."""

    def __init__(self, files: JobFiles, attempt: int, host: int, spool: Path) -> None:
        self._files = files
        self._attempt = attempt
        self._is_silent = host > 0
        self._spool = spool
        self._read_bytes = 0
        self._lock = threading.Lock()
        self._stages: dict[Stage, float] = {}
        self._curves: dict[str, Curve] = defaultdict(Curve)
        self._unsaved: dict[str, list[tuple[int, float | str, float]]] = defaultdict(list)
        self._chunks = 0
        self._saved = (0, 0, 0.0)
        self._pause = SAVE_INTERVAL
        # The last point of each metric, from which a point without a step goes on.
        self._last: dict[str, Point] = {}
        self._restored: dict[str, int] = {}

    def resume(self, steps: dict[str, int], values: dict[str, float | str]) -> None:
        """Go on from a commit's last points. One of format version 1 has steps and no values."""
        with self._lock:
            self._restored = dict(steps)
            self._last = {
                name: (step, float(values.get(name, "nan"))) for name, step in steps.items()
            }
            for name in steps.keys() & values.keys():
                self._curves[name].add(*self._last[name])

    def enter(self, stage: Stage) -> None:
        self._stages = {stage: time.time()} | self._stages

    def start(self) -> None:
        threading.Thread(target=self._save_periodically, daemon=True).start()

    def save(self, *, with_points: bool = True) -> dict[str, Point]:
        """Store all that was logged so far, and return the last point of each metric."""
        if self._is_silent:
            return {}
        with self._lock:
            # While the store is down, the points wait on the disk and not in memory.
            while self._read_chunk():
                self._save_points()
            if with_points and self._unsaved:
                self._save_points()
            stages, now = self._stages, time.time()
            if (state := (len(stages), self._read_bytes, now // HEARTBEAT_INTERVAL)) != self._saved:
                curves = {name: curve.points() for name, curve in self._curves.items()}
                data = Activity(
                    stages=stages, curves=curves, restored=self._restored, saved_at=now
                ).to_json()
                self._files.store.write(self._files.activity_key(self._attempt), data)
                self._saved, self._pause = state, max(SAVE_INTERVAL, len(data) / _BYTES_A_SECOND)
            return dict(self._last)

    def last_points(self) -> dict[str, Point]:
        """Return the same on any host. Another than host 0 may be some seconds behind."""
        if not self._is_silent:
            return self.save()
        curves = self._files.activity(self._attempt).curves
        return self._last | {name: points[-1] for name, points in curves.items() if points}

    def _read_chunk(self) -> bool:
        """Take in what the function has logged, and say whether that fills a chunk."""
        room = CHUNK_POINTS - sum(map(len, self._unsaved.values()))
        with suppress(FileNotFoundError), self._spool.open("rb") as file:
            file.seek(self._read_bytes)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                if room <= 0:
                    break
                self._read_bytes += len(line)
                with suppress(ValueError, TypeError):  # A full disk tears a line.
                    room -= self._take(*json.loads(line.decode()))
        return room <= 0

    def _take(self, given_step: int | None, at: float, values: dict[str, float]) -> int:
        for name, value in values.items():
            last_step, _ = self._last.get(name, (-1, 0.0))
            step = last_step + 1 if given_step is None else given_step
            self._last[name] = step, value
            self._curves[name].add(step, value)
            self._unsaved[name].append((step, to_json_number(value), at))
        return len(values)

    def _save_points(self) -> None:
        key = self._files.points_key(self._attempt, self._chunks)
        self._files.store.write(key, Points(metrics=self._unsaved).to_json())
        self._chunks += 1
        self._unsaved.clear()

    def _save_periodically(self) -> None:
        due_at = time.monotonic() + POINTS_INTERVAL
        while True:
            time.sleep(self._pause)
            if is_due := time.monotonic() > due_at:
                due_at = time.monotonic() + POINTS_INTERVAL
            with suppress(KineticError):
                self.save(with_points=is_due)
