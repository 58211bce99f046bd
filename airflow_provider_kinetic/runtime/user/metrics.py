"""``log_metrics()``. It only appends to a local file, which the runner carries to the store."""

from __future__ import annotations

import functools
import json
import os
import sys
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.scratch import Scratch

MAX_METRICS = 200
MAX_NAME_LENGTH = 200
# The largest whole number that a browser holds exactly.
MAX_STEP = 2**53

_names: set[str] = set()


def log_metrics(step: int | None = None, **values: Any) -> None:
    """Add a point to the curve of each name. It waits neither for the store nor for a JAX value.

    Without ``step``, each point follows the last one of its name, also after a restart. Only
    host 0's points are kept. Outside a job it only checks its arguments.
    """
    log_values(step, values)


def log_values(step: int | None, values: Mapping[str, Any]) -> None:
    if not _names.issuperset(values):
        _admit(values)
    place = None if step is None else _whole(step)
    read = {name: v if _is_pending(v) else _number(name, v) for name, v in values.items()}
    if spool := _spool(os.getpid(), os.environ.get(protocol.SCRATCH_VARIABLE)):
        spool.add(place, read)


def flush() -> None:
    """Wait for the points whose values a device is still computing."""
    if spool := _spool(os.getpid(), os.environ.get(protocol.SCRATCH_VARIABLE)):
        spool.flush()


class _Spool:
    def __init__(self, scratch: Scratch) -> None:
        self._file = scratch.metrics.open("ab", buffering=0)
        self._waiter = ThreadPoolExecutor(1, thread_name_prefix="kinetic-metrics")
        self._last: Future[None] | None = None

    def add(self, step: int | None, values: dict[str, Any]) -> None:
        is_behind = self._last is not None and not self._last.done()
        if is_behind or any(type(value) is not float for value in values.values()):
            self._last = self._waiter.submit(self._write, step, time.time(), values)
        else:
            self._write(step, time.time(), values)

    def flush(self) -> None:
        if self._last:
            self._last.result()

    def _write(self, step: int | None, at: float, values: dict[str, Any]) -> None:
        try:
            numbers = {name: _number(name, value) for name, value in values.items()}
            self._file.write(f"{json.dumps([step, at, numbers])}\n".encode())
        except (ConfigurationError, OSError) as error:  # No point is worth a run.
            _warn(f"log_metrics() lost a point: {error}")


@functools.cache
def _spool(_process_id: int, _root: str | None) -> _Spool | None:
    scratch = Scratch.current()
    is_first_host = os.environ.get(protocol.HOST_INDEX_VARIABLE, "0") == "0"
    return _Spool(scratch) if scratch and is_first_host else None


@functools.lru_cache(1)
def _warn(message: str) -> None:
    print(message, file=sys.stderr)


def _admit(values: Mapping[str, Any]) -> None:
    for name in values:
        if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
            raise ConfigurationError(
                f"{name[:60]!r} cannot name a metric; use 1 to {MAX_NAME_LENGTH} characters that "
                "can be printed."
            )
    if len(_names.union(values)) > MAX_METRICS:
        raise ConfigurationError(
            f"A job may log {MAX_METRICS} metrics; pass what changes as step=, not in a name."
        )
    _names.update(values)


def _whole(step: Any) -> int:
    try:
        if (
            not isinstance(step, str | bytes)
            and 0 <= (number := int(step)) < MAX_STEP
            and number == step
        ):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigurationError(f"log_metrics(step={repr(step)[:60]}) needs a whole number from 0 up.")


def _is_pending(value: Any) -> bool:
    """A JAX array never changes, so it can be read later."""
    return hasattr(value, "is_ready") and value.size == 1 and not value.is_ready()


def _number(name: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value.item() if hasattr(value, "item") else value)
    except Exception as error:
        problem = f" ({str(error)[:100]})"
    else:
        problem = ""
    raise ConfigurationError(
        f"The metric {name!r} is a {type(value).__name__} that is not one number{problem}; log a "
        "scalar, such as a mean."
    )
