"""Explaining a pickling failure: which object caused it, and how the call refers to it."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from typing import Any

from airflow_provider_kinetic.core.payload import imports
from airflow_provider_kinetic.core.payload.call.pickler import NeedsWorkersPython, TooLarge
from airflow_provider_kinetic.core.payload.call.references import NeedsAirflow
from airflow_provider_kinetic.exceptions import PackagingError
from airflow_provider_kinetic.runtime.definitions import code_objects

# Limits of the search: the parts tried per object, and the levels of nesting.
_MAX_PARTS = 20_000
_MAX_DEPTH = 30


def explain(
    parts: Mapping[str, object],
    error: Exception,
    dump: Callable[[object], object],
    names_in_code: Set[str],
) -> PackagingError:
    """Return an error that names the innermost object that ``dump`` cannot pickle."""
    trail: list[str] = []
    visited: set[int] = set()
    culprit: object = None
    candidates: Iterable[tuple[str, object]] = parts.items()
    for _ in range(_MAX_DEPTH):
        unvisited = ((step, part) for step, part in candidates if id(part) not in visited)
        if not (failure := _first_failure(unvisited, dump)):
            break
        step, culprit, error = failure
        trail.append(step)
        visited.add(id(culprit))
        is_whole = _is_from_airflow(culprit) or (_is_too_large(error) and not callable(culprit))
        candidates = () if is_whole else _parts(culprit, names_in_code)
    route = "".join(step if step[0] in ".[" else f" -> {step}" for step in trail)
    route = route.removeprefix(" -> ") or "The call"
    if _is_too_large(error):
        return PackagingError(
            f"{route} is too large: a function and its arguments may have 1 GiB, and must fit in "
            "the worker's memory twice. Save it to a file and pass it as Data."
        )
    if isinstance(error, NeedsWorkersPython):
        return PackagingError(
            f"{route} has no source that Python {error} could run; define it, or its class, at the "
            "top level of a file, or leave out python= so that the job has the worker's Python."
        )
    if not trail and not isinstance(error, NeedsAirflow):
        return PackagingError(f"The function and its arguments cannot be packed ({error!r}).")
    if not isinstance(error, NeedsAirflow):
        return PackagingError(
            f"{route} is {_describe(culprit)} and cannot travel to the job ({error}); create it "
            "inside the function, or pass plain values."
        )
    if getattr(type(culprit), "_airflow_is_task_decorator", False):
        return PackagingError(
            f"{route} is an Airflow task, and a job has no Airflow; call its .function outside "
            "this function's body, or move the shared code to a plain helper."
        )
    if ", which imports " in str(error):
        return PackagingError(
            f"{route} {error}, and a job has no Airflow; import what it needs of that module at "
            "the top of the DAG file, or keep shared code in a module without Airflow."
        )
    what = (
        f"is {_describe(culprit)} that belongs to Airflow" if _is_from_airflow(culprit) else error
    )
    return PackagingError(
        f"{route} {what}, and a job has no Airflow; pass what it needs as an argument, such as "
        '"{{ ds }}" or "{{ var.value.name }}", and keep shared code in a module without Airflow.'
    )


def _first_failure(
    parts: Iterable[tuple[str, object]], dump: Callable[[object], object]
) -> tuple[str, object, Exception] | None:
    for step, part in itertools.islice(parts, _MAX_PARTS):
        try:
            dump(part)
        except PackagingError:  # That is about a top-level statement, and not about this part.
            continue
        except Exception as error:
            return step, part, error
    return None


def _is_too_large(error: Exception) -> bool:
    return isinstance(error, TooLarge | MemoryError)


def _is_from_airflow(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        return imports.needs_airflow(value.__name__)
    definition = value if isinstance(value, type | types.FunctionType) else type(value)
    return imports.needs_airflow(str(definition.__module__))


def _describe(value: object) -> str:
    if isinstance(value, type | types.FunctionType | types.ModuleType):
        kind = "class" if isinstance(value, type) else type(value).__name__
        return f"the {kind} {value.__name__}"
    return f"a {type(value).__module__}.{type(value).__qualname__}".replace("builtins.", "")


def _parts(value: Any, names_in_code: Set[str]) -> Iterator[tuple[str, object]]:
    """Yield the objects that are pickled with ``value``, each with a label for the message."""
    if isinstance(value, types.FunctionType):
        names = (name for code in code_objects.nested(value.__code__) for name in code.co_names)
        yield from ((n, value.__globals__[n]) for n in names if n in value.__globals__)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):
                yield name, cell.cell_contents
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        yield from (("a default argument", default) for default in defaults)
    elif isinstance(value, functools.partial):
        yield from {".func": value.func, ".args": value.args, ".keywords": value.keywords}.items()
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, types.ModuleType):
        yield from ((f".{n}", item) for n, item in vars(value).items() if n in names_in_code)
    elif isinstance(value, type):
        yield from ((f".{n}", item) for n, item in vars(value).items() if n[:5] != "_abc_")
        yield from ((f"its base {base.__name__}", base) for base in value.__bases__)
    else:
        yield from ((f".{n}", item) for n, item in getattr(value, "__dict__", {}).items())
        yield f"its class {type(value).__name__}", type(value)
