"""Functions that a pickled call invokes inside the job to rebuild its objects.

The worker's pickler writes references to them in place of objects that it cannot pickle as is.
"""

import functools
from typing import Any

from airflow_provider_kinetic.runtime.contract.scratch import Scratch


def input_path(index: int) -> str:
    """Return the local path that replaces a ``Data`` argument."""
    return _input_paths()[index]


@functools.cache
def _input_paths() -> list[str]:
    return Scratch.own().read_instructions().inputs.paths


def shipped_file(relative: str) -> str:
    """Return the path in the job's source folder that replaces a module's ``__file__``."""
    return str(Scratch.own().source / relative)


def cached(function: Any, parameters: dict[str, Any]) -> Any:
    """Rebuild a function that was decorated with ``functools.lru_cache``."""
    return functools.lru_cache(**parameters)(function)


def dispatcher(registry: dict[type, Any]) -> Any:
    """Rebuild a ``functools.singledispatch`` function from its registry."""
    dispatch = functools.singledispatch(registry[object])
    for kind, function in registry.items():
        dispatch.register(kind, function)
    return dispatch
