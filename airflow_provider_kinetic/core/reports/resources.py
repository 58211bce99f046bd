"""Combines the resource use of a job's hosts and attempts into peaks, means and charts."""

from __future__ import annotations

import asyncio
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.monitor.progress import workers
from airflow_provider_kinetic.runtime.contract.protocol import SILENCE_NOTICE, JobRecord
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, read_or_none
from airflow_provider_kinetic.runtime.diagnostics import usage
from airflow_provider_kinetic.runtime.diagnostics.usage import Series, Usage

# The most documents that are read, one for each host of each attempt. The latest come first.
MAX_DOCUMENTS = 256
# A chart with more lines than this shows their lowest, mean and highest value.
MAX_LINES = 8
MEASURES = (usage.UTILISATION, usage.DEVICE_MEMORY, usage.CPU, usage.MEMORY, usage.DISK)
# An accelerator is reported if it was idle for this share of its time, and for this many seconds.
_IDLE_SHARE, _IDLE_SECONDS = 0.5, 10.0
_RECENT_SECONDS = 300


class Source(NamedTuple):
    """A host, or one of its accelerators."""

    host: int
    chip: int | None


class Figures(NamedTuple):
    """One measure over the whole job. The peak is one source's, and so is the limit."""

    peak: float
    mean: float
    limit: float | None


class SignOfLife(NamedTuple):
    """When a running job last showed that it works. Its hosts report that at least each minute."""

    # The last metric, commit or output of any host, or else the start of the function.
    at: float
    # The last metric or commit, or None if the attempt has made none.
    worked_at: float | None
    is_stalled: bool


class Chart(NamedTuple):
    """One measure's lines by their labels, over the seconds that the function has run."""

    seconds: list[float]
    lines: dict[str, list[float | None]]
    restarts: list[float]


@dataclass(frozen=True)
class Resources:
    """The stored resource use of a job, by attempt and host."""

    usages: dict[tuple[int, int], Usage]
    # With ``Shards``, how many seconds after its attempt's first worker each one started.
    delays: dict[tuple[int, int], float] = field(default_factory=dict)

    @property
    def device(self) -> str:
        """The kind of accelerator, "GPU" or "TPU", or '' for none."""
        kinds = (each.device for _, each in sorted(self.usages.items(), reverse=True))
        return next((kind.upper() for kind in kinds if kind in ("gpu", "tpu")), "")

    @property
    def links(self) -> dict[str, str]:
        """The name of the experiment tracker for each link. A job's own text is not trusted."""
        links = (link for _, each in sorted(self.usages.items()) for link in each.links)
        named = {link: name for link in links if (name := usage.tracker_of(link))}
        return dict(list(named.items())[: usage.MAX_LINKS])

    def progress(self, record: JobRecord) -> SignOfLife | None:
        """Return the progress of an attempt that has not ended, if its function is running."""
        hosts = [each for (attempt, _), each in self.usages.items() if attempt == record.attempt]
        if not (at := max((each.progress_at for each in hosts), default=0)):
            return None
        # A person at a breakpoint makes no progress.
        is_stalled = not record.debug and time.time() - at >= SILENCE_NOTICE
        return SignOfLife(at, max(each.worked_at for each in hosts) or None, is_stalled)

    def figures(self, measure: str) -> Figures | None:
        found = [series for _, _, series in self._series(measure) if series.seconds > 0]
        if not found:
            return None
        highest = max(found, key=lambda series: series.peak)
        mean = statistics.fmean([each.mean for each in found], [each.seconds for each in found])
        return Figures(highest.peak, mean, highest.limit)

    def idle_note(self) -> str:
        """Return a sentence if accelerators sat idle or could not be read, or else ''."""
        seconds: dict[Source, float] = defaultdict(float)
        idle: dict[Source, float] = defaultdict(float)
        for _, source, series in self._series(usage.UTILISATION):
            seconds[source] += series.seconds
            idle[source] += series.idle_seconds
        _, run_seconds = self._attempt_starts()
        if self.device and not seconds and run_seconds >= _IDLE_SECONDS:
            return f"The {self.device} reported no utilisation, so it may not have been used."
        wasted = [
            s for s in sorted(idle) if idle[s] >= max(_IDLE_SECONDS, _IDLE_SHARE * seconds[s])
        ]
        if not wasted:
            return ""
        share = sum(idle[each] for each in wasted) / sum(seconds[each] for each in wasted)
        if len(wasted) == len(seconds):
            which = f"The {self.device}{'s' if len(wasted) > 1 else ''}"
        else:
            names = ", ".join(map(self._label, wasted[:4])) + (", ..." if wasted[4:] else "")
            which = f"{len(wasted)} of {len(seconds)} {self.device}s ({names})"
        return f"{which} sat idle for {share:.0%} of the time that the function ran."

    def lately(self) -> tuple[float | None, str]:
        """Return one attempt's recent mean utilisation, and a sentence if a chip was idle."""
        means, idle = [], 0
        _, end = self._attempt_starts()
        for pair, _, series in self._series(usage.UTILISATION):
            # A host or worker that has left has no values this late.
            first = (end - self.delays.get(pair, 0.0) - _RECENT_SECONDS) / self.usages[pair].period
            last = series.values[int(max(0, first)) :]
            if values := [value for value in last if value is not None and 0 <= value <= 100]:
                means.append(statistics.fmean(values))
                idle += means[-1] < usage.IDLE_BELOW and series.seconds >= _IDLE_SECONDS
        note = f"The {self.device} is idle."
        if len(means) > 1:
            note = f"{idle} of {len(means)} {self.device}s {'is' if idle == 1 else 'are'} idle."
        return statistics.fmean(means) if means else None, note if idle else ""

    def chart(self, measure: str) -> Chart:
        """Return a measure's lines on one grid, with each attempt right after the one before."""
        starts, end = self._attempt_starts()
        step = max([end / usage.MAX_VALUES, *(each.period for each in self.usages.values())])
        cells: dict[Source, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for (attempt, host), source, series in self._series(measure):
            period = self.usages[attempt, host].period
            start = starts[attempt] + self.delays.get((attempt, host), 0.0)
            for index, value in enumerate(series.values):
                if value is not None:
                    cells[source][int((start + index * period) / step)].append(value)
        combine = statistics.fmean if measure in usage.RATES else max
        grid = range(math.ceil(end / step))
        lines = {
            self._label(source): [combine(row[cell]) if cell in row else None for cell in grid]
            for source, row in sorted(cells.items())
        }
        if len(lines) > MAX_LINES:
            lines = _spread(list(lines.values()))
        return Chart([(cell + 1) * step for cell in grid], lines, list(starts.values())[1:])

    def _series(self, measure: str) -> Iterator[tuple[tuple[int, int], Source, Series]]:
        for (attempt, host), each in self.usages.items():
            for name, series in each.series.items():
                measured, _, chip = name.partition("/")
                if measured == measure:
                    source = Source(host, int(chip) if chip.isdecimal() else None)
                    yield (attempt, host), source, series

    def _attempt_starts(self) -> tuple[dict[int, float], float]:
        """Return the seconds that had been run when each attempt began, and in all."""
        lengths: dict[int, float] = defaultdict(float)
        for (attempt, host), each in sorted(self.usages.items()):
            delay = self.delays.get((attempt, host), 0.0)
            for series in each.series.values():
                lengths[attempt] = max(lengths[attempt], delay + len(series.values) * each.period)
        starts, elapsed = {}, 0.0
        for attempt, length in lengths.items():
            starts[attempt] = elapsed
            elapsed += length
        return starts, elapsed

    def _label(self, source: Source) -> str:
        host = f"{'worker' if self.delays else 'host'} {source.host}"
        if source.chip is None:
            return host
        has_hosts = any(number for _, number in self.usages)
        return f"{self.device} {source.chip}" + (f" on {host}" if has_hosts else "")


async def read(files: JobFiles, records: list[JobRecord]) -> Resources:
    """Read what the hosts of some attempts, oldest first, have stored."""

    def read_one(attempt: int, host: int) -> Usage | None:
        # One host's damaged file must not hide the others.
        found = read_or_none(files.store, Usage, files.usage_key(attempt, host))
        return found if found and found.period >= 1 else None

    hosts: list[tuple[int, int]] = []
    delays: dict[tuple[int, int], float] = {}
    for record in reversed(records):
        numbers = list(range(min(record.hosts, MAX_DOCUMENTS)))
        if record.shards:
            states = await workers(files, record.attempt)
            first = min((each.started_at for each in states.values()), default=0.0)
            delays |= {(record.attempt, n): each.started_at - first for n, each in states.items()}
            # Of too many, those that still run matter most.
            numbers = sorted(states, key=lambda number: -states[number].saved_at)
        hosts += [(record.attempt, number) for number in numbers]
    del hosts[MAX_DOCUMENTS:]
    found = await asyncio.gather(*(in_thread(read_one, *pair) for pair in hosts))
    return Resources({pair: each for pair, each in zip(hosts, found, strict=True) if each}, delays)


def _spread(lines: list[list[float | None]]) -> dict[str, list[float | None]]:
    columns = [[v for v in column if v is not None] for column in zip(*lines, strict=True)]
    return {
        "mean": [statistics.fmean(column) if column else None for column in columns],
        "highest": [max(column, default=None) for column in columns],
        "lowest": [min(column, default=None) for column in columns],
    }
