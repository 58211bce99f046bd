"""Checks of a call's ``Shards`` that need neither its files nor a job."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from airflow_provider_kinetic.core.config.data import Data, location_text
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.shards import MAX_SHARDS
from airflow_provider_kinetic.runtime.user.shards import Shards


def too_many_shards() -> ConfigurationError:
    return ConfigurationError(
        f"A task may have {MAX_SHARDS:,} shards, and this one has more; put several inputs in each "
        "file or item, or divide them between tasks."
    )


def normal(shards: Shards) -> Shards:
    """Return ``Shards`` whose source is one path or a list, or raise if it can be neither."""
    source, pattern = shards
    if not isinstance(pattern, str) or not pattern:
        raise ConfigurationError(
            f"Shards cannot take the pattern {pattern!r}; give one like '*.txt'."
        )
    if (text := location_text(source)) and text.strip():
        return shards
    if hasattr(source, "iter_references"):
        problem = "cannot get a task's result here; pass it in an argument, list, tuple or dict"
    elif isinstance(source, Data):
        problem = "takes a path as it is; leave out Data()"
    elif isinstance(source, str | bytes | Shards) or not isinstance(source, Sequence):
        problem = f"needs a path or a list, and got a {type(source).__name__}; give it one of those"
    elif not source:
        problem = "has an empty list; skip the task when there is nothing to do"
    elif pattern != "*":
        problem = "has a pattern and a list; filter the list, and leave out the pattern"
    elif len(source) > MAX_SHARDS:
        raise too_many_shards()
    elif Data in map(type, items := list(source)):
        problem = "has a Data in its list, which every worker would download; give it their folder"
    else:
        return Shards(items)
    raise ConfigurationError(f"Shards {problem}.")


def check_options(options: JobOptions, *, has_shards: bool) -> None:
    if not has_shards:
        if options.workers is not None:
            raise ConfigurationError(
                "workers= shares out a kinetic.Shards argument, and the task has none; pass one "
                "or, for hosts that train together, use hosts=."
            )
        return
    replace(options, workers=1)  # This checks that each accelerator has one host.
    if options.resume_source or options.debug:
        raise ConfigurationError(
            "resume_from= and debug= do not suit a task with Shards. A retry runs only the shards "
            "that are left, as a later run does with cache=True; to debug, call the function "
            "itself on a local folder."
        )


def check_may_map(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Raise if the function ignores or loops over its ``Shards``. The job notices other cases."""
    with suppress(OSError, TypeError, ValueError, SyntaxError):
        named = inspect.signature(function).bind_partial(*args, **kwargs).arguments
        name = next((name for name, value in named.items() if isinstance(value, Shards)), None)
        if name is None or hasattr(function, "__wrapped__"):
            return
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
        loops = [node.iter for node in nodes if isinstance(node, ast.For | ast.comprehension)]
        used = {node.id for node in nodes if isinstance(node, ast.Name) and node not in loops}
        if used.isdisjoint({name, "locals", "vars", "eval"}):
            raise ConfigurationError(
                f"The function never maps its Shards; call {name}.map(function), where that "
                "function takes a shard and a folder for its outputs."
            )
