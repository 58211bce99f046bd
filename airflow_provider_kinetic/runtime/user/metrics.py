"""``log_metrics()``, which appends points to a local spool file that the runner uploads."""

from __future__ import annotations

import functools
import json
import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.user import rehearsal

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

MAX_METRICS = 200
MAX_NAME_LENGTH = 200
# Steps stay below this, as JavaScript in the UI cannot represent larger integers exactly.
MAX_STEP = 2**53

# The metric names that this process has validated so far.
_names: set[str] = set()


def log_metrics(step: int | None = None, **values: Any) -> None:
    """Record metric values, each as one point on the curve of its name.

    The call appends to a local file that is uploaded in the background. It does not wait for the
    store, or for a JAX value that is still being computed. Each metric comes from the lowest host
    that logs it, and there from the first process. Outside a job it only validates its arguments.

    .. code-block:: python

        import airflow_provider_kinetic as kinetic

        for step in range(1, 101):
            kinetic.log_metrics(step, loss=1 / step, learning_rate=0.01)
        kinetic.log_metrics(test_accuracy=0.97)

    :param step: The position on the x axis, an integer from 0 up. By default each metric uses its
        own last step plus one, starting at 0, and continues from the last ``commit()`` after a
        restart. If a step is logged twice, the later value is shown.
    :param values: One number for each metric name: a Python number, or a one-element array or
        tensor. A job can have 200 names, each of up to 200 printable characters.
    :raises ConfigurationError: If the step, a name or a value is invalid, or there are too many
        names.
    """
    log_values(step, values)


def log_values(step: int | None, values: Mapping[str, Any]) -> None:
    """Like ``log_metrics()``, but takes a mapping, so that a metric may be named "step"."""
    if not _names.issuperset(values):
        _register_names(values)
    step = None if step is None else _to_step(step)
    numbers = {name: v if _is_pending(v) else _to_float(name, v) for name, v in values.items()}
    if spool := _current_spool():
        spool.add(step, numbers)
    elif rehearsal.stand_in:
        for name, value in numbers.items():
            rehearsal.stand_in._log(step, name, _to_float(name, value))
    else:
        _show_progress(int(time.monotonic()))


def flush() -> None:
    """Block until every point is written, including values that a device is still computing."""
    if spool := _current_spool():
        spool.flush()


class _Spool:
    """Appends points to the metrics file in order, one JSON line for each call.

    A pending JAX value, and any point queued behind it, is written by a background thread.
    """

    def __init__(self, scratch: Scratch) -> None:
        self._file = scratch.metrics.open("ab", buffering=0)
        self._last_write: Future[None] | None = None

    def add(self, step: int | None, values: dict[str, Any]) -> None:
        is_behind = self._last_write is not None and not self._last_write.done()
        if is_behind or any(type(value) is not float for value in values.values()):
            # Python refuses this in a thread that has outlived the function.
            with suppress(RuntimeError):
                self._last_write = self._writer.submit(self._write, step, time.time(), values)
                return
            self.flush()
        self._write(step, time.time(), values)

    @functools.cached_property
    def _writer(self) -> ThreadPoolExecutor:
        # Imported here: the import fails in such a thread too, which may need only output_dir().
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(1, thread_name_prefix="kinetic-metrics")

    def flush(self) -> None:
        if self._last_write:
            self._last_write.result()

    def _write(self, step: int | None, at: float, values: dict[str, Any]) -> None:
        try:
            numbers = {name: _to_float(name, value) for name, value in values.items()}
            self._file.write(f"{json.dumps([step, at, numbers])}\n".encode())
        except (ConfigurationError, OSError) as error:  # A lost point must not fail the job.
            _warn_once(f"log_metrics() lost a point: {error}")


def _current_spool() -> _Spool | None:
    """Return this process's spool, or None outside a job and in all but a host's first."""
    return _open_spool(os.getpid(), os.environ.get(protocol.SCRATCH_VARIABLE))


@functools.cache
def _open_spool(_process_id: int, _scratch_root: str | None) -> _Spool | None:
    """Open the spool. The arguments are only the cache key, so that a fork opens its own."""
    scratch = Scratch.current()
    return _Spool(scratch) if scratch and Ranks.own().local_rank == 0 else None


@functools.lru_cache(1)
def _show_progress(_second: int) -> None:
    """Tell the runner that this rank is not stalled. The argument limits it to once a second."""
    if scratch := Scratch.current():
        with suppress(OSError):
            scratch.unkept_metrics.touch()


@functools.lru_cache(1)
def _warn_once(message: str) -> None:
    """Print a message to stderr, unless it repeats the previous one."""
    print(message, file=sys.stderr)


def _register_names(values: Mapping[str, Any]) -> None:
    """Validate metric names, and count them towards ``MAX_METRICS``."""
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


def _to_step(step: Any) -> int:
    if not isinstance(step, str | bytes):
        with suppress(TypeError, ValueError, OverflowError):
            number = int(step)
            if 0 <= number < MAX_STEP and number == step:
                return number
    raise ConfigurationError(f"log_metrics(step={repr(step)[:60]}) needs a whole number from 0 up.")


def _is_pending(value: Any) -> bool:
    """Return whether the value is a JAX scalar that is still being computed.

    JAX arrays are immutable, so one can safely be read later.
    """
    return hasattr(value, "is_ready") and value.size == 1 and not value.is_ready()


def _to_float(name: str, value: Any) -> float:
    problem = ""
    if not isinstance(value, str | bytes):
        try:
            return float(value.item() if hasattr(value, "item") else value)
        except Exception as error:
            problem = f" ({str(error)[:100]})"
    raise ConfigurationError(
        f"The metric {name!r} is a {type(value).__name__} that is not one number{problem}; log a "
        "scalar, such as a mean."
    )
