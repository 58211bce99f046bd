"""The runner's thread that samples its host's resource use and uploads it."""

from __future__ import annotations

import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.runtime.diagnostics.this_host import ThisHost
from airflow_provider_kinetic.runtime.diagnostics.usage import (
    CPU,
    DISK,
    MAX_LINKS,
    MEMORY,
    Reading,
    Recorder,
    Usage,
    tracker_links,
)
from airflow_provider_kinetic.runtime.process import cgroup, descendants

Sampler = Callable[[], dict[str, Reading]]

# The least and the most seconds between samples, and between uploads. Both grow with the job's age.
_SAMPLE_INTERVALS = (1.0, 10.0)
_UPLOAD_INTERVALS = (5.0, 60.0)
# The share of a core that sampling may take. On a machine with many processes it is slower.
_MAX_CORE_SHARE = 0.004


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
        processes = descendants.descendants()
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


class UsageMonitor:
    """Records what a host uses while the function runs. Nothing that fails here fails the job.

    :param env: The function's environment variables.
    :param progress: Returns the host's ``Usage.progress_at`` and ``Usage.worked_at``.
    """

    def __init__(
        self, host: ThisHost, env: Mapping[str, str], progress: Callable[[], tuple[float, float]]
    ) -> None:
        self._progress = progress
        self._host = host
        self._launch = host.launch
        self._env = env
        self._recorder = Recorder()
        self._links: list[str] = []
        self._began_at = 0.0
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._upload_lock = threading.Lock()

    def start(self) -> None:
        self._began_at = time.monotonic()
        host = HostSampler(self._host.scratch.root, has_container=self._launch.has_container)
        threading.Thread(target=self._sample_periodically, args=[host.sample], daemon=True).start()
        # A thread of its own, so that a slow store leaves no gap in the samples.
        threading.Thread(target=self._save_periodically, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def read_output(self, lines: list[str]) -> None:
        """Keep the links to experiment trackers that lines of the function's output have."""
        for line in lines:
            for link in tracker_links(line):
                if link not in self._links and len(self._links) < MAX_LINKS:
                    self._links.append(link)

    def save(self) -> None:
        """Try once to upload what has been recorded."""
        with self._upload_lock, suppress(Exception):
            progress_at, worked_at = self._progress()
            with self._lock:
                usage = Usage(
                    period=self._recorder.period,
                    device=self._launch.device,
                    series=self._recorder.series(),
                    links=list(self._links),
                    progress_at=progress_at,
                    worked_at=worked_at,
                )
            if usage.series or usage.links:
                files = self._host.files
                files.store.write(
                    files.usage_key(self._host.attempt, self._host.number), usage.to_json()
                )

    def _elapsed(self) -> float:
        return time.monotonic() - self._began_at

    def _sample_periodically(self, sample_host: Sampler) -> None:
        interval = _SAMPLE_INTERVALS[0]
        samplers = [sample_host, *self._accelerator_samplers()]
        while not self._stopped.wait(interval):
            cpu_before = time.thread_time()
            readings: dict[str, Reading] = {}
            for sample in samplers:
                with suppress(Exception):
                    readings |= sample()
            elapsed = self._elapsed()
            with self._lock:
                self._recorder.add(elapsed, readings)
            affordable = (time.thread_time() - cpu_before) / _MAX_CORE_SHARE
            interval = max(affordable, _clamp(elapsed / 100, *_SAMPLE_INTERVALS))

    def _save_periodically(self) -> None:
        # There is one more upload after the stop, or saving large outputs would look like a stall.
        while not self._stopped.is_set():
            time.sleep(_clamp(self._elapsed() / 10, *_UPLOAD_INTERVALS))
            self.save()

    def _accelerator_samplers(self) -> list[Sampler]:
        # Imported here, as they come without bytecode and a CPU job needs neither.
        if self._launch.device == "gpu":
            from airflow_provider_kinetic.runtime.diagnostics.accelerators.gpu import GpuSampler

            return [GpuSampler(self._env).sample]
        if self._launch.device == "tpu":
            from airflow_provider_kinetic.runtime.diagnostics.accelerators.tpu import TpuSampler

            return [TpuSampler(self._env).sample]
        return []


def _clamp(value: float, least: float, most: float) -> float:
    return min(most, max(least, value))
