"""Waits for processes that the function left running, as one may still be saving a file."""

from __future__ import annotations

import math
import os
import time

from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.process import descendants

# Leftover processes are killed once no saved file has changed for this many seconds.
QUIET_TIMEOUT = 5.0
# They are killed after this many seconds even if files are still changing.
WRITING_TIMEOUT = 120.0
# Seconds before the wait is logged. Processes such as multiprocessing's resource tracker exit
# sooner, and are not worth logging.
_ANNOUNCE_AFTER = 1.0
# Seconds between scans of the files.
_CHECK_INTERVAL = 0.5


class LeftoverProcesses:
    """Decides how long to wait for leftover processes, and logs those that will be killed."""

    def __init__(self, scratch: Scratch, log: LogFn) -> None:
        self._scratch = scratch
        self._log = log
        self._began_at: float | None = None
        self._changed_at = self._checked_at = -math.inf
        self._stamps: object = None
        self._has_announced = False

    def keep_waiting(self) -> bool:
        """Return whether leftover processes are running and neither timeout has passed."""
        running = [each for each in descendants.descendants(os.getpid()) if not each.is_debugger()]
        if not running:
            return False
        now = time.monotonic()
        names = ", ".join(map(str, running[:10]))
        self._began_at = self._began_at or now
        if now - self._checked_at > _CHECK_INTERVAL:
            self._checked_at = now
            if (stamps := self._scratch.output_stamps()) != self._stamps:
                self._stamps, self._changed_at = stamps, now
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
