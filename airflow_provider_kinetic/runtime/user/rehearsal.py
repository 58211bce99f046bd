"""The function's side of ``kinetic.testing``: a stand-in for a job, and a planned preemption."""

from __future__ import annotations

import json
import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.contract.protocol import ATTEMPT_VARIABLE
from airflow_provider_kinetic.runtime.contract.scratch import Scratch

# Set by check_resume, as JSON: a folder for each process's list of calls, and the kind and number
# of the call at which the first attempt is preempted.
VARIABLE = "KINETIC_REHEARSAL"
POLL, COMMIT, SOLO_COMMIT = "p", "c", "s"
_WAIT_SECONDS = 60.0

_calls: Counter[str] = Counter()


@dataclass
class StandInJob:
    """What a function has done under ``kinetic.testing.job()``."""

    output_dir: Path
    metrics: dict[str, dict[int, float]] = field(default_factory=dict)
    commits: int = 0
    _polls_left: float = field(default=float("inf"), repr=False)

    def preempt(self, after: int = 0) -> None:
        """Make ``kinetic.preempted()`` return True, after ``after`` more calls of it."""
        self._polls_left = after

    def _poll(self) -> bool:
        self._polls_left -= 1
        return self._polls_left < 0

    def _log(self, step: int | None, name: str, value: float) -> None:
        points = self.metrics.setdefault(name, {})
        points[next(reversed(points), -1) + 1 if step is None else step] = value


stand_in: StandInJob | None = None


def is_preempted_at_poll(scratch: Scratch) -> bool:
    """Count a call of ``preempted()``, and return whether the notice comes at it."""
    if is_due := _count(POLL):
        # A short task may get here before its processes have met, and could not agree to stop.
        _wait_until(scratch.own_process.polls_preemption.exists)
    return is_due


def after_commit(scratch: Scratch, all_hosts: bool) -> None:
    """Count a commit. If the job is to lose its node after it, end this process."""
    if not _count(COMMIT if all_hosts else SOLO_COMMIT):
        return
    folder = Path(json.loads(os.environ[VARIABLE])[0])

    def is_complete() -> bool:
        counts = [file.read_text().count(COMMIT) for file in folder.glob("1-*")]
        return sum(count >= _calls[COMMIT] for count in counts) >= Ranks.own().world_size

    _wait_until(lambda: not all_hosts or is_complete())
    scratch.preemption_seen.touch()
    scratch.preempted.touch()
    os.kill(os.getpid(), signal.SIGKILL)


def _count(kind: str) -> bool:
    """Record a call, and return whether it is the one at which to preempt the job."""
    if VARIABLE not in os.environ:
        return False
    (folder, *planned), attempt = json.loads(os.environ[VARIABLE]), os.environ[ATTEMPT_VARIABLE]
    with Path(folder, f"{attempt}-{os.getpid()}").open("a") as calls:
        calls.write(kind)
    _calls[kind] += 1
    return attempt == "1" and planned == [kind, _calls[kind]]


def _wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
