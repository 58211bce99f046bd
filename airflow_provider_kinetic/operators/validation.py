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

# The template expression that an error suggests for a context key, if not the key itself.
_TEMPLATE_EXAMPLES = {"ti": "ti.try_number", "params": "params.name", "dag_run": "dag_run.conf"}


def check_options(arguments: Mapping[str, Any]) -> None:
    """Check the job options among a task's arguments, except templates and XCom references."""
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
    """Raise ``ConfigurationError`` for an unknown option, and suggest the closest name."""
    for name in names:
        if name not in accepted and not name.startswith("_"):
            nearest = difflib.get_close_matches(name, accepted, n=1, cutoff=0)[0]
            raise ConfigurationError(f"There is no option {name!r}; did you mean {nearest!r}?")


def check_needs_no_context(
    function: Callable[..., Any], positional: int, keywords: Collection[str]
) -> None:
    """Raise ``ConfigurationError`` if the function expects Airflow's context, which a job lacks.

    :param positional: How many positional arguments the task passes.
    :param keywords: The names of the keyword arguments that the task passes.
    """
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Some built-in functions have no signature.
        return
    for index, parameter in enumerate(parameters):
        name = parameter.name
        if parameter.kind is parameter.VAR_KEYWORD:
            missing = [key for key in _context_keys_read(function, name) if key not in keywords]
            expects_context = name == "context" or bool(missing)
            name = missing[0] if missing else "ds"  # The key that the message uses as an example.
        else:
            is_positional = index < positional and parameter.kind is not parameter.KEYWORD_ONLY
            is_passed = is_positional or name in keywords
            has_default = parameter.default is not None and parameter.default is not parameter.empty
            expects_context = name in Context.__annotations__ and not is_passed and not has_default
        if expects_context:
            value = _TEMPLATE_EXAMPLES.get(name.replace("task_instance", "ti"), name)
            title = getattr(function, "__name__", "function")
            raise ConfigurationError(
                f"{title}'s parameter {parameter.name!r} expects Airflow's context, which a job "
                f'does not get; pass a template: {title}({name}="{{{{ {value} }}}}").'
            )


def _context_keys_read(function: Callable[..., Any], mapping: str) -> list[str]:
    """Return the context keys that the function's bytecode reads as ``mapping["key"]``."""
    instructions = dis.get_instructions(function) if inspect.isfunction(function) else ()
    return [
        key.argval
        for variable, key in itertools.pairwise(instructions)
        if variable.argval == mapping and key.opname == "LOAD_CONST"
        if isinstance(key.argval, str) and key.argval in Context.__annotations__
    ]


def _is_rendered_later(value: object) -> bool:
    """Return whether Airflow resolves the value at run time: a template, XComArg or function."""
    if isinstance(value, str):
        return "{{" in value or "{%" in value
    return hasattr(value, "iter_references") or inspect.isfunction(value)
