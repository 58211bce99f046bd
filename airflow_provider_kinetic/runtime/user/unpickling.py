"""Functions that a pickled call refers to, which rebuild its objects inside the job."""

from __future__ import annotations

import functools
import types
from typing import Any

from airflow_provider_kinetic.runtime.contract.scratch import Scratch

input_paths: list[str] = []


def input_path(index: int) -> str:
    """Stand in the pickle for a ``Data``."""
    return input_paths[index]


def shipped_file(relative: str) -> str:
    """Stand in the pickle for a module's ``__file__``."""
    return str(Scratch.own().source / relative)


def new_module(name: str) -> types.ModuleType:
    """Stand in the pickle for a module that travels by value."""
    return types.ModuleType(name)


def cached(function: Any, parameters: dict[str, Any]) -> Any:
    """Stand in the pickle for ``functools.lru_cache``."""
    return functools.lru_cache(**parameters)(function)


def dispatcher(registry: dict[type, Any]) -> Any:
    """Stand in the pickle for ``functools.singledispatch``."""
    dispatch = functools.singledispatch(registry[object])
    for kind, function in registry.items():
        dispatch.register(kind, function)
    return dispatch
