"""The processes that a function leaves running, one of which may still be saving a file."""

from __future__ import annotations

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.process import descendants

# They are killed once output_dir() has not changed for this long, or at the latest after the other.
QUIET_TIMEOUT = 5.0
WRITING_TIMEOUT = 120.0
# Helpers such as multiprocessing's resource tracker end by themselves, and are not worth a line.
_ANNOUNCE_AFTER = 1.0
_CHECK_INTERVAL = 0.5


class LeftoverProcesses:
    """Decides how long to wait for them, and names in the log those that are killed."""

    def __init__(self, outputs: Path, log: LogFn) -> None:
        self._outputs = outputs
        self._log = log
        self._began_at: float | None = None
        self._changed_at = self._checked_at = -math.inf
        self._state: object = None
        self._has_announced = False

    def keep_waiting(self) -> bool:
        running = descendants.descendants(os.getpid())
        if not running:
            return False
        now, names = time.monotonic(), ", ".join(map(str, running[:10]))
        self._began_at = self._began_at or now
        if now - self._checked_at > _CHECK_INTERVAL:
            self._checked_at = now
            if (state := _state_of(self._outputs)) != self._state:
                self._state, self._changed_at = state, now
        is_quiet = now - self._changed_at > QUIET_TIMEOUT
        if is_quiet or now - self._began_at > WRITING_TIMEOUT:
            self._log(
                f"Killing the process(es) that the function left running: {names}. A file that one "
                "was writing may be incomplete; wait for it before the function returns."
            )
            return False
        if now - self._began_at > _ANNOUNCE_AFTER and not self._has_announced:
            self._has_announced = True
            self._log(f"The function has returned. Waiting for the process(es) it started: {names}")
        return True


def _state_of(folder: Path) -> set[tuple[str, int, int]]:
    state = set()
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                status = Path(parent, name).stat()
                state.add((f"{parent}/{name}", status.st_size, status.st_mtime_ns))
    return state
