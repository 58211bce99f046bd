"""Measures the CPU, memory and disk that a job uses on its host."""

from __future__ import annotations

import os
import shutil
import time
from pathlib import Path

from airflow_provider_kinetic.runtime.diagnostics.usage import CPU, DISK, MEMORY, Reading
from airflow_provider_kinetic.runtime.process import cgroup, descendants


class HostSampler:
    """Samples the runner's descendants, and the disk that holds a folder.

    :param has_container: Whether the cgroup holds this job alone. On a worker it has other tasks.
    """

    def __init__(self, folder: Path, *, has_container: bool) -> None:
        self._folder = folder
        self._has_container = has_container
        self._sampled_at = time.monotonic()
        self._cpu_seconds = _cpu_seconds([])

    def sample(self) -> dict[str, Reading]:
        disk = shutil.disk_usage(self._folder)
        readings = {DISK: Reading(disk.used, disk.used + disk.free)}
        processes = descendants.descendants(os.getpid())
        now, cpu_seconds = time.monotonic(), _cpu_seconds(processes)
        if processes:
            cores = (cpu_seconds - self._cpu_seconds) / (now - self._sampled_at)
            readings[CPU] = Reading(max(0, cores), os.cpu_count())
            readings[MEMORY] = self._memory(processes)
        # The total dips while a process has ended and its parent has not yet collected it.
        self._sampled_at, self._cpu_seconds = now, max(cpu_seconds, self._cpu_seconds)
        return readings

    def _memory(self, processes: list[descendants.Process]) -> Reading:
        page = os.sysconf("SC_PAGE_SIZE")
        limit = cgroup.memory_limit() or os.sysconf("SC_PHYS_PAGES") * page
        used = cgroup.memory_used() if self._has_container else None
        return Reading(used or page * sum(process.resident_pages for process in processes), limit)


def _cpu_seconds(processes: list[descendants.Process]) -> float:
    """Return the CPU time of live processes and of all that have ended before."""
    own = os.times()
    ticks = sum(process.cpu_ticks for process in processes)
    return own.children_user + own.children_system + ticks / os.sysconf("SC_CLK_TCK")
