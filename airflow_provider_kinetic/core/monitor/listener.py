"""The callbacks through which a watcher reports to a task log or a terminal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from airflow_provider_kinetic.core.rate_limit import UNPACED, LogPacer
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord


def ignore(_: object) -> None:
    pass


@dataclass(frozen=True)
class Listener:
    note: Callable[[str], None] = ignore
    # Given a line of the job's, or those that ``pace`` put together, joined by newlines.
    line: Callable[[str], None] = ignore
    pacer: LogPacer = UNPACED
    # Told of each attempt as it is taken up. It may block.
    attempt: Callable[[JobRecord], None] = ignore
