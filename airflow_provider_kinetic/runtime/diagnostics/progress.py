"""Measures how long a host's function has shown no sign of progress."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress

from airflow_provider_kinetic.runtime.contract.scratch import Scratch


class Progress:
    """Progress is output, a metric or a commit.

    :param activity: Returns a value that changes with each output or commit.
    """

    def __init__(self, scratch: Scratch, activity: Callable[[], object]) -> None:
        self._scratch = scratch
        self._metric_files = (scratch.metrics, scratch.unkept_metrics)
        self._activity = activity
        self._last_signs: list[object] = []
        self._changed_at = time.monotonic()

    def silence(self) -> float:
        """Return the seconds since a call last found progress. Call it often."""
        signs = [self._activity()]
        for file in self._metric_files:
            with suppress(OSError):
                signs.append(file.stat().st_mtime_ns)
        # A thread may still be saving the model. Earlier, a logger's files would hide a stall.
        if self._scratch.process(0).returned.exists():
            signs.append(self._scratch.output_stamps())
        if signs != self._last_signs:
            self._last_signs, self._changed_at = signs, time.monotonic()
        return time.monotonic() - self._changed_at
