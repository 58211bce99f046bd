"""Keeps what one worker added up over its own shards from passing as the whole job's result.

The rule also holds for a worker that happened to run every shard. Otherwise a task would pass its
first small run, and fail on the day of a preemption or a cache hit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import values
from airflow_provider_kinetic.runtime.contract.scratch import Scratch

# The path, size and mtime of each file.
Stamps = set[tuple[str, int, int]]

_OTHER_FILES = (
    "Write a file that is the same in every worker to output_dir() before map(). Keep one that you "
    "do not need in a temporary folder, or list it in .kineticignore, and do not return its path."
)


class TotalsGuard:
    """Notices the files and metrics that a worker's function makes once ``map`` has begun.

    :param list_work: Returns the stamps of the working directory's files to save.
    """

    def __init__(self, scratch: Scratch, list_work: Callable[[], Stamps]) -> None:
        self._scratch, self._list_work = scratch, list_work
        self._output_stamps: Stamps = set()
        self._work_stamps: Stamps = set()
        self._has_checked_work = False
        self._metrics_size_after_map = 0

    def note_map_called(self) -> None:
        self._output_stamps = self._scratch.output_stamps(with_work=False)
        self._work_stamps = self._list_work()

    def note_map_returned(self) -> None:
        self._metrics_size_after_map = self._metrics_size()

    def written(self, *, with_work: bool = True) -> list[str]:
        """Return the names of the files to save that were written since ``map`` was called."""
        stamps = self._scratch.output_stamps(with_work=False) - self._output_stamps
        if with_work:
            stamps |= self._list_work() - self._work_stamps
        return sorted(Path(path).name for path, _, _ in stamps)

    def check_during_map(self) -> None:
        """Raise if a shard's call has written a file outside its own folder."""
        # The working directory may have many files, so only the first shard is checked for it.
        written = self.written(with_work=not self._has_checked_work)
        self._has_checked_work = True
        if written:
            raise ConfigurationError(
                f"The function wrote {written[0]} during map(), in output_dir() or the working "
                "directory, and only one worker's are saved; write to the folder `out`. "
                f"{_OTHER_FILES}"
            )

    def check_ending(self, value: Any, written: Sequence[str], output_uri: str) -> None:
        """Raise if the function has ended with what may be a total.

        A text or a boolean may be one too, as ``json.dumps(counts)`` and ``all(passed)`` are.

        :param value: Its result, as JSON.
        :param written: What ``written`` returned before the runner added the index.
        """
        value = values.plain(value)
        if written:
            what = f"wrote or returned the file {written[0]} once map() had begun"
        elif self._metrics_size() > self._metrics_size_after_map:
            what = "logged a metric after map()"
        elif value is None or _has_only_paths(value, output_uri):
            return
        else:
            what = f"returned {value!r:.60}, where only None or paths of output_dir() will do"
        message = (
            f"The function {what}. A worker may run only some of the shards, and cannot read their "
            "files back, so a total or a merged file could be wrong. Every shard is finished, and "
            "in the outputs. Return kinetic.output_dir(), and add up over its _index.jsonl in a "
            "later task."
        )
        raise ConfigurationError(f"{message} {_OTHER_FILES}" if written else message)

    def _metrics_size(self) -> int:
        return self._scratch.metrics.stat().st_size if self._scratch.metrics.exists() else 0


def _has_only_paths(value: Any, output_uri: str) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return bool(value) and all(_has_only_paths(item, output_uri) for item in value)
    return isinstance(value, str) and value.startswith(output_uri)
