"""A metric's points, thinned to a size that does not grow and with its spikes kept."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable

Point = tuple[int, float]

# Each keeps its lowest and its highest point.
BUCKETS = 500


class Curve:
    def __init__(self, points: Iterable[Point] = ()) -> None:
        self._width = 1
        self._buckets: dict[int, dict[int, float]] = {}
        self._ends: list[Point] = []
        for step, value in points:
            self.add(step, value)

    def add(self, step: int, value: float) -> None:
        """Add a point, in any order. It replaces one at the same step."""
        ends = self._ends = self._ends or [(step, value)] * 2
        if step <= ends[0][0]:
            ends[0] = step, value
        if step >= ends[1][0]:
            ends[1] = step, value
        self._put(step, value)
        while len(self._buckets) > BUCKETS:
            buckets, self._buckets, self._width = self._buckets, {}, 2 * self._width
            for bucket in buckets.values():
                for point in bucket.items():
                    self._put(*point)

    def points(self) -> list[Point]:
        kept = {step: value for bucket in self._buckets.values() for step, value in bucket.items()}
        return sorted((kept | dict(self._ends)).items())

    def _put(self, step: int, value: float) -> None:
        bucket = self._buckets.setdefault(step // self._width, {})
        bucket[step] = value
        if len(bucket) > 2:
            del bucket[sorted(bucket.items(), key=_height)[1][0]]


def joined(parts: Iterable[tuple[list[Point], int]]) -> tuple[list[Point], list[int]]:
    """Return one curve from each attempt's, and the steps at which a later attempt took over.

    A part comes with the step of the commit that it began from, or -1. From its first step past
    that, what was logged before has been trained again, and is dropped.
    """
    whole: dict[int, float] = {}
    restarts: list[int] = []
    for points, restored in parts:
        first = next((step for step, _ in points if step > restored), None)
        if whole and first is not None:
            restarts = [*(step for step in restarts if step < first), first]
            whole = {step: value for step, value in whole.items() if step < first}
        whole.update(points)
    is_long = len(whole) > 2 * BUCKETS + 2
    return Curve(whole.items()).points() if is_long else sorted(whole.items()), restarts


def to_json_number(value: float) -> float | str:
    """JSON has no NaN or infinity. ``float()`` reads either form back."""
    return value if math.isfinite(value) else json.dumps(value)


def _height(point: Point) -> float:
    # A run that diverged must stay visible.
    return math.inf if math.isnan(point[1]) else point[1]
