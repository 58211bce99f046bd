"""One host's resource use over an attempt, in a size that does not grow with its length."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.protocol import Timestamp

# The most values of a series. When it is full, each pair of them becomes one.
MAX_VALUES = 240
# An accelerator is idle while its utilisation, in percent, is below this.
IDLE_BELOW = 5.0

# What is measured. The names are stored, and an accelerator's are followed by "/" and its number.
CPU = "cpu"
MEMORY = "memory"
DISK = "disk"
UTILISATION = "utilisation"
DEVICE_MEMORY = "device-memory"
# A period shows the mean of these. It shows the peak of the others, which are sizes.
RATES = (CPU, UTILISATION)

# The most links that are kept for a host.
MAX_LINKS = 10

_SERVER = r"https?://[\w.-]{1,253}(?::\d{1,5})?"
_SEGMENT = r"/[\w.%~-]{1,200}"
_TRACKERS = {
    "MLflow": rf"{_SERVER}(?:{_SEGMENT}){{0,6}}(?:/#)?/experiments/\d{{1,20}}/runs/[0-9a-f]{{32}}",
    "Weights & Biases": rf"{_SERVER}{_SEGMENT}{_SEGMENT}/runs/[\w-]{{1,128}}",
}


class Reading(NamedTuple):
    """A measurement in cores, percent or bytes, and the most that it can be."""

    value: float
    limit: float | None = None


@dataclass(frozen=True, kw_only=True)
class Series:
    """One measure over time. The peak and the mean are those of all samples, not of ``values``."""

    # One for each period, or None where there was no sample.
    values: list[float | None]
    peak: float
    mean: float
    limit: float | None
    # How long it was measured, and for how much of that an accelerator was idle.
    seconds: float
    idle_seconds: float


@dataclass(frozen=True, kw_only=True)
class Usage(Document):
    """What one host used while the function ran, and the experiment trackers that it named."""

    # The seconds that each value of a series covers.
    period: float = 1.0
    # "gpu" or "tpu", if the host has one.
    device: str | None = None
    series: dict[str, Series] = field(default_factory=dict)
    links: list[str] = field(default_factory=list)
    # When it last showed a metric, a commit or output. 0 once its function has ended.
    progress_at: Timestamp = 0.0
    # The same without output, which a thread may print while the work hangs. 0 if there was none.
    worked_at: Timestamp = 0.0


def measure_of(name: str) -> str:
    """Return what a series measures, without its accelerator's number."""
    return name.partition("/")[0]


class _Period(NamedTuple):
    """The samples within one period. ``area`` is the sum of each value times its seconds."""

    seconds: float = 0.0
    area: float = 0.0
    peak: float = 0.0

    def merged(self, other: _Period) -> _Period:
        peak = max(self.peak, other.peak)
        return _Period(self.seconds + other.seconds, self.area + other.area, peak)


@dataclass
class _Track:
    periods: list[_Period] = field(default_factory=list)
    limit: float | None = None
    idle_seconds: float = 0.0


class Recorder:
    """Collects samples into series of at most ``MAX_VALUES`` equal periods."""

    def __init__(self) -> None:
        self.period = 1.0
        self._tracks: dict[str, _Track] = {}
        self._elapsed = 0.0

    def add(self, elapsed: float, readings: Mapping[str, Reading]) -> None:
        """Add readings that stand for the time between the last call and ``elapsed``."""
        start, self._elapsed = self._elapsed, elapsed
        while elapsed >= MAX_VALUES * self.period:
            self._double_period()
        for name, (value, limit) in readings.items():
            track = self._tracks.setdefault(name, _Track())
            track.limit = limit
            if measure_of(name) == UTILISATION and value < IDLE_BELOW:
                track.idle_seconds += elapsed - start
            for index in range(int(start / self.period), int(elapsed / self.period) + 1):
                seconds = min(elapsed, (index + 1) * self.period) - max(start, index * self.period)
                if seconds > 0:
                    track.periods += [_Period()] * (index + 1 - len(track.periods))
                    sample = _Period(seconds, value * seconds, value)
                    track.periods[index] = track.periods[index].merged(sample)

    def series(self) -> dict[str, Series]:
        tracks = self._tracks.items()
        return {name: _series(name, track) for name, track in tracks if track.periods}

    def _double_period(self) -> None:
        self.period *= 2
        for track in self._tracks.values():
            even, odd = track.periods[::2], track.periods[1::2]
            pairs = itertools.zip_longest(even, odd, fillvalue=_Period())
            track.periods = [first.merged(second) for first, second in pairs]


def _series(name: str, track: _Track) -> Series:
    def shown(period: _Period) -> float | None:
        if not period.seconds:
            return None
        return round(period.area / period.seconds, 2) if measure_of(name) in RATES else period.peak

    seconds = sum(period.seconds for period in track.periods)
    return Series(
        values=list(map(shown, track.periods)),
        peak=max(period.peak for period in track.periods),
        mean=sum(period.area for period in track.periods) / seconds,
        limit=track.limit,
        seconds=seconds,
        idle_seconds=track.idle_seconds,
    )


def tracker_links(line: str) -> list[str]:
    """Return the addresses of MLflow and Weights & Biases runs in a line of output."""
    if "/runs/" not in line:
        return []
    links = re.findall(_TRACKERS["MLflow"], line, re.ASCII)
    # A server of one's own has any name, but the client starts its lines with "wandb:".
    if not links and "wandb" in line:
        return re.findall(_TRACKERS["Weights & Biases"], line, re.ASCII)
    return links


def tracker_of(link: str) -> str | None:
    """Return the name of the tracker that a link leads to, or None if it is no such link."""
    matching = (name for name, form in _TRACKERS.items() if re.fullmatch(form, link, re.ASCII))
    return next(matching, None)
