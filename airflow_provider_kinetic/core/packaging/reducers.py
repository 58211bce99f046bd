"""Pickle reducers for common objects that cloudpickle would refuse or get wrong."""

from __future__ import annotations

import datetime
import functools
import os
import types
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any
from zoneinfo import ZoneInfo

from airflow_provider_kinetic.runtime.user import unpickling
from airflow_provider_kinetic.runtime.user.api import TEMPORARY_OUTPUT_PREFIX

# Airflow's classes that load XCom values on access.
_LAZY_SEQUENCES = ("LazyXComSequence", "_MapResult", "_ZipResult", "_ConcatResult")
_CACHED_FUNCTION = type(functools.cache(len))
_DISPATCHER_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


def wrapped_function(value: Any) -> Any:
    """Return the function inside one of functools' decorators, or None for any other value."""
    kind = type(value)
    is_dispatcher = kind is types.FunctionType and value.__code__ is _DISPATCHER_CODE
    if kind is _CACHED_FUNCTION or is_dispatcher:
        inner = value.__wrapped__
    else:
        inner = value.func if kind is functools.cached_property else None
    return inner if isinstance(inner, types.FunctionType) else None


def for_wrapper(value: Any) -> Any:
    """Reduce a ``cached_property``, ``lru_cache`` or ``singledispatch`` wrapper."""
    if isinstance(value, functools.cached_property):
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if type(value) is _CACHED_FUNCTION:
        return unpickling.cached, (value.__wrapped__, value.cache_parameters())
    return unpickling.dispatcher, (dict(value.registry),)


def for_worker_types(value: Any) -> Any:
    """Reduce os.environ, or an Airflow or pendulum value, for the job. Return None for others."""
    kind = type(value)
    if value is os.environ or value is os.environb:  # A copy would put its secrets in the store.
        return getattr, (os, "environ" if value is os.environ else "environb")
    if issubclass(kind, PurePath) and TEMPORARY_OUTPUT_PREFIX in str(value):
        raise ValueError("output_dir() was called outside the job")
    package = str(kind.__module__).partition(".")[0]
    if package == "airflow":
        if kind.__name__ in _LAZY_SEQUENCES and isinstance(value, Sequence):
            return list, ([value[index] for index in range(len(value))],)
        if kind.__name__ == "ParamsDict" and isinstance(value, Mapping):
            return dict, (dict(value),)
    return _for_pendulum(value) if package == "pendulum" else None


def _for_pendulum(value: object) -> Any:
    """Reduce a pendulum object to the standard library's type, or return None."""
    if isinstance(value, datetime.datetime):
        # Protocols before 4 drop ``fold``, which marks the repeated hour when DST ends.
        return datetime.datetime, datetime.datetime.__reduce_ex__(value, 5)[1]
    if isinstance(value, datetime.date):
        return datetime.date, (value.year, value.month, value.day)
    if isinstance(value, datetime.time):
        return datetime.time, datetime.time.__reduce_ex__(value, 5)[1]
    if isinstance(value, datetime.timedelta):
        return datetime.timedelta, (0, value.total_seconds())
    if isinstance(value, ZoneInfo) and value.key != "UTC":
        return ZoneInfo, (value.key,)
    if isinstance(value, datetime.tzinfo):
        return datetime.timezone, (value.utcoffset(None) or datetime.timedelta(),)
    return None
