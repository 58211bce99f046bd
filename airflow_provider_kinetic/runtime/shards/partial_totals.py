"""Keeps what one worker added up over its own shards from passing as the whole job's result.

The rule also holds for a worker that happened to run every shard. Otherwise a task would pass its
first small run, and fail on the day of a preemption or a cache hit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import values

OTHER_FILES = (
    "Write a file that is the same in every worker to output_dir() before map(). Keep one that you "
    "do not need in a temporary folder, or list it in .kineticignore, and do not return its path."
)


def check(value: Any, written: Sequence[str], has_logged: bool, output_uri: str) -> None:
    """Raise if the function has ended with what may be a total.

    A text or a boolean may be one too, as ``json.dumps(counts)`` and ``all(passed)`` are.

    :param value: Its result, as JSON.
    :param written: The files to save that it has written or returned since it called ``map``.
    :param has_logged: Whether it has logged a metric since ``map`` returned.
    """
    value = values.plain(value)
    if written:
        what = f"wrote or returned the file {written[0]} once map() had begun"
    elif has_logged:
        what = "logged a metric after map()"
    elif value is None or _has_only_paths(value, output_uri):
        return
    else:
        what = f"returned {value!r:.60}, where only None or paths of output_dir() will do"
    message = (
        f"The function {what}. A worker may run only some of the shards, and cannot read their "
        "files back, so a total or a merged file could be wrong. Every shard is finished, and in "
        "the outputs. Return kinetic.output_dir(), and add up over its _index.jsonl in a later "
        "task."
    )
    raise ConfigurationError(f"{message} {OTHER_FILES}" if written else message)


def _has_only_paths(value: Any, output_uri: str) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return bool(value) and all(_has_only_paths(item, output_uri) for item in value)
    return isinstance(value, str) and value.startswith(output_uri)
