"""Pickle reducers for common objects that cloudpickle would refuse or get wrong."""

from __future__ import annotations

import datetime
import functools
import os
import pickle
import re
import threading
import types
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, TypeGuard
from zoneinfo import ZoneInfo

from airflow_provider_kinetic.runtime.definitions import portable_classes
from airflow_provider_kinetic.runtime.definitions.in_place import InPlaceFunction
from airflow_provider_kinetic.runtime.user import airflow_exceptions, unpickling
from airflow_provider_kinetic.runtime.user.api import TEMPORARY_OUTPUT_PREFIX

# Airflow's classes that load XCom values on access.
_LAZY_SEQUENCES = ("LazyXComSequence", "_MapResult", "_ZipResult", "_ConcatResult")
# The resolvers that come with OmegaConf start with "oc.", and work in the job.
_OWN_RESOLVER = re.compile(r"\$\{\s*(?!oc\.)[\w.-]+\s*:")
_CACHED_FUNCTION = type(functools.cache(len))
_DISPATCHER_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]


def is_task(value: object) -> TypeGuard[Any]:
    """Return whether a value is what ``@task`` or ``@kinetic.run`` made of its ``function``."""
    return hasattr(type(value), "_airflow_is_task_decorator") or _is_remote_function(value)


def is_dispatcher(value: object) -> bool:
    return type(value) is types.FunctionType and value.__code__ is _DISPATCHER_CODE


def is_airflow_exception(value: object) -> bool:
    """Return whether a value is one of the exception classes that a job has a stand-in for."""
    if not isinstance(value, type) or value.__module__ not in airflow_exceptions.MODULES:
        return False
    return value.__name__ in airflow_exceptions.NAMES


def is_lazy_xcom(value: object) -> bool:
    """Return whether a value is a sequence that loads XCom values on access."""
    kind = type(value)
    is_from_airflow = str(kind.__module__).startswith("airflow.")
    return is_from_airflow and kind.__name__ in _LAZY_SEQUENCES and isinstance(value, Sequence)


def for_lazy_xcom(value: Sequence[object]) -> Any:
    return list, ([value[index] for index in range(len(value))],)


def wrapped_function(value: Any) -> Any:
    """Return the function inside one of functools' decorators, or None for any other value."""
    kind = type(value)
    if kind is _CACHED_FUNCTION or is_dispatcher(value):
        inner = value.__wrapped__
    else:
        inner = value.func if kind is functools.cached_property else None
    return inner if isinstance(inner, types.FunctionType | types.MethodType) else None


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
    if package == "airflow" and kind.__name__ == "ParamsDict" and isinstance(value, Mapping):
        return dict, (dict(value),)
    if _is_remote_function(value):
        return InPlaceFunction, (value.function,)
    return _for_pendulum(value) if package == "pendulum" else None


def for_library_types(value: Any) -> Any:
    """Reduce an object that does not pickle well by itself. Return None for others."""
    kind = type(value)
    if kind is threading.local:  # Each thread has its own contents, and the job has new threads.
        return threading.local, ()
    if str(kind.__module__) == "omegaconf.nodes":
        return _for_config_value(value)
    return portable_classes.reduce(value) if isinstance(value, type) else None


def _is_remote_function(value: object) -> bool:
    return hasattr(type(value), "_is_remote_function")


def _for_config_value(node: Any) -> Any:
    """Resolve an OmegaConf value that uses a resolver of the worker's, such as Hydra's ``now``."""
    text, key = node._value(), node._key()
    if not isinstance(text, str) or not _OWN_RESOLVER.search(text):
        return None
    try:
        resolved = node._get_parent()[key]
    except Exception:
        return None  # The job may register the resolver.
    if not isinstance(resolved, str | int | float | PurePath | None):
        return None
    make, arguments, state, *rest = node.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    return make, arguments, state | {"_val": resolved}, *rest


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
