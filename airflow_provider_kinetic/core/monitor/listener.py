"""The callbacks through which a watcher reports to a task log or a terminal."""

from collections.abc import Callable
from dataclasses import dataclass, field

from airflow_provider_kinetic.core.rate_limit import UNPACED, LogPacer
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord


def ignore(_: object) -> None:
    pass


@dataclass(frozen=True)
class Listener:
    """Callbacks that receive a job's progress. By default, each does nothing."""

    # Receives the watcher's own status messages.
    note: Callable[[str], None] = ignore
    # Receives one line of the job's log, or several that the pacer joined with newlines.
    line: Callable[[str], None] = ignore
    pacer: LogPacer = UNPACED
    # Called when the watcher starts to watch an attempt. May block.
    attempt: Callable[[JobRecord], None] = ignore
    # For an attempt, how many of each host's first lines to leave out.
    skipped_lines: dict[int, list[int]] = field(default_factory=dict)
