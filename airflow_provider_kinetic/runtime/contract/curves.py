"""Downsamples a metric's points to a bounded size while keeping its spikes."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable

# A step and the metric's value at that step.
Point = tuple[int, float]

# The maximum number of buckets in a curve. Each bucket keeps its lowest and highest point.
BUCKETS = 500


class Curve:
    """A downsampled series of one metric's points.

    Steps are grouped into buckets of equal width, which doubles whenever there are too many. The
    first and last points are always kept.
    """

    def __init__(self, points: Iterable[Point] = ()) -> None:
        self._bucket_width = 1
        self._buckets: dict[int, dict[int, float]] = {}
        # The points with the lowest and the highest step.
        self._ends: list[Point] = []
        for step, value in points:
            self.add(step, value)

    def add(self, step: int, value: float) -> None:
        """Add a point, in any order. It replaces an earlier point at the same step."""
        if not self._ends:
            self._ends = [(step, value), (step, value)]
        if step <= self._ends[0][0]:
            self._ends[0] = step, value
        if step >= self._ends[1][0]:
            self._ends[1] = step, value
        self._put(step, value)
        while len(self._buckets) > BUCKETS:
            self._bucket_width *= 2
            old_buckets, self._buckets = self._buckets, {}
            for bucket in old_buckets.values():
                for point in bucket.items():
                    self._put(*point)

    def points(self) -> list[Point]:
        """Return the points that were kept, sorted by step."""
        kept = {step: value for bucket in self._buckets.values() for step, value in bucket.items()}
        return sorted((kept | dict(self._ends)).items())

    def _put(self, step: int, value: float) -> None:
        bucket = self._buckets.setdefault(step // self._bucket_width, {})
        bucket[step] = value
        if len(bucket) > 2:  # Drop the point with the middle value.
            del bucket[sorted(bucket.items(), key=_sort_key)[1][0]]


def joined(parts: Iterable[tuple[list[Point], int]]) -> tuple[list[Point], list[int]]:
    """Join the curves of a job's attempts into one.

    An attempt repeats the training after the commit that it restored. So from its first step past
    that commit, the points of earlier attempts are dropped.

    :param parts: For each attempt in order, its points and the step that it restored, or -1.
    :return: The joined points, and the steps at which a later attempt starts.
    """
    merged: dict[int, float] = {}
    restarts: list[int] = []
    for points, restored in parts:
        first = next((step for step, _ in points if step > restored), None)
        if merged and first is not None:
            restarts = [*(step for step in restarts if step < first), first]
            merged = {step: value for step, value in merged.items() if step < first}
        merged.update(points)
    is_long = len(merged) > 2 * BUCKETS + 2
    return Curve(merged.items()).points() if is_long else sorted(merged.items()), restarts


def to_json_number(value: float) -> float | str:
    """Return the value, or a string for NaN and infinity, which JSON cannot represent.

    ``float()`` reads either form back.
    """
    return value if math.isfinite(value) else json.dumps(value)


def _sort_key(point: Point) -> float:
    # NaN sorts highest and is therefore kept, so that a diverged run stays visible.
    return math.inf if math.isnan(point[1]) else point[1]
