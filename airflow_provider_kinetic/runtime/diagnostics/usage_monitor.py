"""The runner's thread that samples its host's resource use and uploads it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from airflow_provider_kinetic.runtime.diagnostics import tracker_links
from airflow_provider_kinetic.runtime.diagnostics.host_sampler import HostSampler
from airflow_provider_kinetic.runtime.diagnostics.this_host import ThisHost
from airflow_provider_kinetic.runtime.diagnostics.usage import Reading, Recorder, Usage

Sampler = Callable[[], dict[str, Reading]]

# The least and the most seconds between samples, and between uploads. Both grow with the job's age.
_SAMPLE_INTERVALS = (1.0, 10.0)
_UPLOAD_INTERVALS = (5.0, 60.0)
# The share of a core that sampling may take. On a machine with many processes it is slower.
_MAX_CORE_SHARE = 0.004


class UsageMonitor:
    """Records what a host uses while the function runs. Nothing that fails here fails the job.

    :param env: The function's environment variables.
    """

    def __init__(self, host: ThisHost, env: Mapping[str, str]) -> None:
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
            for link in tracker_links.find(line):
                if link not in self._links and len(self._links) < tracker_links.MAX_LINKS:
                    self._links.append(link)

    def save(self) -> None:
        """Try once to upload what has been recorded."""
        with self._upload_lock, suppress(Exception):
            with self._lock:
                usage = Usage(
                    period=self._recorder.period,
                    device=self._launch.device,
                    series=self._recorder.series(),
                    links=list(self._links),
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
        while not self._stopped.wait(_clamp(self._elapsed() / 10, *_UPLOAD_INTERVALS)):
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
