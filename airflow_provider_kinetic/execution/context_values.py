"""The values of Airflow's context that a task's function asks for by its parameters' names."""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from airflow.sdk import Context

from airflow_provider_kinetic.exceptions import ConfigurationError

_NEED_LOGICAL_DATE = (
    *("logical_date", "ds", "ds_nodash", "ts", "ts_nodash", "ts_nodash_with_tz"),
    *("data_interval_start", "data_interval_end"),
    *("prev_data_interval_start_success", "prev_data_interval_end_success"),
)
# The keys whose values are plain data. The others' are objects that work only on the worker.
PLAIN_KEYS = (
    *_NEED_LOGICAL_DATE,
    *("params", "run_id", "partition_key", "partition_date", "task_instance_key_str"),
    *("prev_start_date_success", "prev_end_date_success", "task_reschedule_count", "try_number"),
    *("expanded_ti_count", "map_index_template", "templates_dict", "test_mode"),
    *("reason", "exception"),
)
_TASK_INSTANCE_REMEDY = (
    "pass an upstream task's result as an argument, return what you would push, and pass a field "
    'as text with a template: attempt="{{ ti.try_number }}"'
)
_REMEDIES = {
    "ti": _TASK_INSTANCE_REMEDY,
    "task_instance": _TASK_INSTANCE_REMEDY,
    "dag_run": "take params, which holds the run's conf, or run_id or logical_date",
    "dag": 'pass a field as text with a template: name="{{ dag.dag_id }}"',
    "task": 'pass a field as text with a template: name="{{ task.task_id }}"',
    "var": "set env_vars={'NAME': kinetic.SecretRef.variable(key)}",
    "conn": "set env_vars={'NAME': kinetic.SecretRef.connection(conn_id, field)}",
    "macros": 'pass the result with a template: day="{{ macros.ds_add(ds, 1) }}"',
}
_OTHER_REMEDY = "use it in a plain @task before or after this one, and pass plain values"


def requested_keys(
    function: Callable[..., Any], positional: int, keywords: Collection[str]
) -> dict[str, bool]:
    """Return the context keys that the function asks for, and whether it cannot do without each.

    :param positional: How many positional arguments the task passes.
    :param keywords: The names of the keyword arguments that the task passes.
    :raises ConfigurationError: If it asks for a value that a job cannot have.
    """
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        return {}
    keys: dict[str, bool] = {}
    for index, parameter in enumerate(parameters):
        name, kind = parameter.name, parameter.kind
        if kind is parameter.VAR_KEYWORD:
            taken = {*keywords, *(other.name for other in parameters[:index])}
            keys |= _keys_of_mapping(function, name, taken)
        elif kind is not parameter.VAR_POSITIONAL and name in Context.__annotations__:
            is_passed = name in keywords or (index < positional and kind != parameter.KEYWORD_ONLY)
            if is_passed or not (parameter.default is None or parameter.default is parameter.empty):
                continue
            if kind is parameter.POSITIONAL_ONLY:
                raise ConfigurationError(
                    f"{_title(function)} gets {name!r} by name, so put it after the '/'."
                )
            keys[name] = parameter.default is parameter.empty
    for key in keys:
        if key not in PLAIN_KEYS:
            raise ConfigurationError(
                f"{_title(function)} asks for {key!r} of Airflow's context, which works only on "
                f"the worker; {_REMEDIES.get(key, _OTHER_REMEDY)}."
            )
    return keys


def for_function(
    function: Callable[..., Any], positional: int, keywords: Collection[str], context: Context
) -> dict[str, Any]:
    """Return the keyword arguments that the function gets from the context."""
    available: Mapping[str, Any] = {"templates_dict": None, **context}  # As PythonOperator has it.
    values = {}
    for key, is_required in requested_keys(function, positional, keywords).items():
        if key in available:
            # Airflow looks some dates up on first use, behind a proxy.
            values[key] = getattr(available[key], "__wrapped__", available[key])
        elif is_required:
            why = "this run has no logical date" if key in _NEED_LOGICAL_DATE else "it is not set"
            raise ConfigurationError(
                f"{_title(function)} asks for {key!r} of Airflow's context, and {why}; take it as "
                f"{key}=None to run without it."
            )
    return values


def _keys_of_mapping(function: Callable[..., Any], name: str, taken: set[str]) -> dict[str, bool]:
    """Return the context keys for the parameter ``**name``, leaving out those that are taken.

    Many functions hand ``**kwargs`` on to a model, so it gets the whole context only on evidence.
    """
    code = getattr(inspect.unwrap(function), "__code__", None)
    reads = [read for read in _reads(code, name) if read[0] not in taken] if code else []
    indexed = [key for key, is_indexed in reads if is_indexed]
    if name == "context" or indexed:
        # A read may be on a branch that this run does not take, so none is required.
        return {key: False for key in (*indexed, *PLAIN_KEYS) if key not in taken}
    return {key: False for key, _ in reads if key in PLAIN_KEYS}


def _reads(code: types.CodeType, mapping: str) -> Iterator[tuple[str, bool]]:
    """Yield each context key in ``mapping["key"]`` with True, and in ``.get("key")`` with False."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for step, first, second in zip(steps, steps[1:], steps[2:], strict=False):
        # From Python 3.13, one instruction may load two variables.
        loaded = step.argval[-1] if step.opname.count("_FAST") == 2 else step.argval
        if loaded != mapping or not ("LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"):
            continue
        if first.opname == "LOAD_CONST" and second.opname in ("BINARY_SUBSCR", "BINARY_OP"):
            key, is_indexed = first.argval, True
        elif first.argval == "get" and second.opname == "LOAD_CONST":
            key, is_indexed = second.argval, False
        else:
            continue
        if isinstance(key, str) and key in Context.__annotations__:
            yield key, is_indexed
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType) and mapping in inner.co_freevars:
            yield from _reads(inner, mapping)


def _title(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", "The function")
