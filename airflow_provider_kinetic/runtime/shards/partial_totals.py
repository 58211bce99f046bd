"""Keeps what one worker added up over its own shards from passing as the whole job's result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import values

UNWANTED_FILES = "A file that you do not need belongs in a temporary folder, or in .kineticignore."


def check(value: Any, written: Sequence[str], output_uri: str) -> None:
    """Raise if a function that saw only some shards has ended with what may be a total.

    A text or a boolean may be one too, as ``json.dumps(counts)`` and ``all(passed)`` are.

    :param value: Its result, as JSON.
    :param written: The files to save that it has written since it called ``map``.
    """
    value = values.plain(value)
    if written:
        what = f"wrote {written[0]}"
    elif value is None or _has_only_paths(value, output_uri):
        return
    else:
        what = "returned more than paths of output_dir()"
    raise ConfigurationError(
        f"The function {what} after map(), in a process that ran only some of the shards, so a "
        "total would be wrong. Every shard is finished, and in the outputs. Return "
        "kinetic.output_dir(), and add up over its _index.jsonl in a later task."
        + (f" {UNWANTED_FILES}" if written else "")
    )


def _has_only_paths(value: Any, output_uri: str) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return bool(value) and all(_has_only_paths(item, output_uri) for item in value)
    return isinstance(value, str) and value.startswith(output_uri)
