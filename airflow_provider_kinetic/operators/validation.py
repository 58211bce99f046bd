"""Checks on a task that can be made while its DAG file is parsed."""

from __future__ import annotations

import difflib
import dis
import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from airflow.sdk import Context

from airflow_provider_kinetic.core.config import options
from airflow_provider_kinetic.exceptions import ConfigurationError

TEMPLATED_OPTIONS = options.TEMPLATED_OPTIONS
_TEMPLATE_EXAMPLES = {"ti": "ti.try_number", "params": "params.name", "dag_run": "dag_run.conf"}


def check_options(arguments: Mapping[str, Any]) -> None:
    """Check the job options among a task's arguments, but for those that are rendered later."""
    known = {name: value for name, value in arguments.items() if name in options.OPTION_NAMES}
    for name in options.TEMPLATED_OPTIONS:
        if _is_rendered_later(known.get(name)):
            del known[name]
    if isinstance(variables := known.get("env_vars"), Mapping):
        known["env_vars"] = {k: "" if _is_rendered_later(v) else v for k, v in variables.items()}
    options.check(known)
    if arguments.get("deferrable") not in (None, True, False):
        raise ConfigurationError(
            f"deferrable cannot be {arguments['deferrable']!r}; give True, False or None."
        )


def check_names(names: Iterable[str], accepted: Collection[str]) -> None:
    for name in names:
        if name not in accepted and not name.startswith("_"):
            nearest = difflib.get_close_matches(name, accepted, n=1, cutoff=0)[0]
            raise ConfigurationError(f"There is no option {name!r}; did you mean {nearest!r}?")


def check_needs_no_context(
    function: Callable[..., Any], positional: int, keywords: Collection[str]
) -> None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return
    for place, parameter in enumerate(parameters):
        name = parameter.name
        if parameter.kind is parameter.VAR_KEYWORD:
            read = [key for key in _keys_read(function, name) if key not in keywords]
            expects_context, name = name == "context" or bool(read), next(iter(read), "ds")
        else:
            given = name in keywords or (
                place < positional and parameter.kind is not parameter.KEYWORD_ONLY
            )
            has_own_default = (
                parameter.default is not None and parameter.default is not parameter.empty
            )
            expects_context = name in Context.__annotations__ and not given and not has_own_default
        if expects_context:
            value = _TEMPLATE_EXAMPLES.get(name.replace("task_instance", "ti"), name)
            title = getattr(function, "__name__", "function")
            raise ConfigurationError(
                f"{title}'s parameter {parameter.name!r} expects Airflow's context, which a job "
                f'does not get; pass a template: {title}({name}="{{{{ {value} }}}}").'
            )


def _keys_read(function: Callable[..., Any], mapping: str) -> list[str]:
    """Return the keys of the context that the code reads as ``mapping["key"]``."""
    steps = dis.get_instructions(function) if inspect.isfunction(function) else ()
    return [
        key.argval
        for name, key in itertools.pairwise(steps)
        if name.argval == mapping and key.opname == "LOAD_CONST"
        if isinstance(key.argval, str) and key.argval in Context.__annotations__
    ]


def _is_rendered_later(value: object) -> bool:
    if isinstance(value, str):
        return "{{" in value or "{%" in value
    return hasattr(value, "iter_references") or inspect.isfunction(value)
