"""All that a runner observes about its function, behind one object."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from airflow_provider_kinetic.runtime.contract.protocol import Failure
from airflow_provider_kinetic.runtime.diagnostics.stall_watch import Progress, StallWatch
from airflow_provider_kinetic.runtime.diagnostics.this_host import ThisHost
from airflow_provider_kinetic.runtime.diagnostics.usage_monitor import UsageMonitor


class HostWatch:
    """Samples resource use and watches for a stall while the function runs.

    :param env: The function's environment variables.
    :param committed_at: Returns when a commit was last under way.
    """

    def __init__(
        self, host: ThisHost, env: Mapping[str, str], committed_at: Callable[[], float]
    ) -> None:
        self._writes = 0
        self._usage = UsageMonitor(host, env)
        progress = Progress(host.scratch, lambda: (self._writes, committed_at()))
        self._stalls = StallWatch(host, progress)

    @property
    def stall(self) -> Failure | None:
        """The failure to end the attempt with, once it has been silent for ``stall_timeout``."""
        return self._stalls.failure

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._stalls.start()
        with suppress(Exception):
            self._usage.start()
        try:
            yield
        finally:
            self._usage.stop()
            self._stalls.stop()

    def on_output(self, lines: list[str]) -> None:
        self._writes += 1
        self._usage.read_output(lines)

    def save(self) -> None:
        self._usage.save()
