"""Naming the object that cannot travel, and how the function reaches it."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from typing import Any

from airflow_provider_kinetic.core.packaging import imports
from airflow_provider_kinetic.core.packaging.pickler import NeedsAirflow
from airflow_provider_kinetic.exceptions import PackagingError

_MOST_TRIALS = 20_000
_MOST_STEPS = 30


def explain(
    parts: Mapping[str, object],
    error: Exception,
    trial: Callable[[object], Exception | None],
    names_in_code: Set[str],
) -> PackagingError:
    """Descend into whichever part fails to pickle until no part of it does."""
    trail: list[str] = []
    seen: set[int] = set()
    culprit: object = None
    candidates: Iterator[tuple[str, object]] = iter(parts.items())
    while len(trail) < _MOST_STEPS:
        fresh = ((step, part) for step, part in candidates if id(part) not in seen)
        tried = ((step, part, trial(part)) for step, part in itertools.islice(fresh, _MOST_TRIALS))
        if (failed := next(((s, p, e) for s, p, e in tried if e is not None), None)) is None:
            break
        step, culprit, error = failed
        trail.append(step)
        seen.add(id(culprit))
        candidates = iter(()) if _is_airflows(culprit) else _parts(culprit, names_in_code)
    route = "".join(step if step[0] in ".[" else f" -> {step}" for step in trail)[4:] or "The call"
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
    what = f"is {_describe(culprit)} that belongs to Airflow" if _is_airflows(culprit) else error
    return PackagingError(
        f"{route} {what}, and a job has no Airflow; pass what it needs as an argument, such as "
        '"{{ ds }}" or "{{ var.value.name }}", and keep shared code in a module without Airflow.'
    )


def _home(value: object) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    return str((value if isinstance(value, type | types.FunctionType) else type(value)).__module__)


def _is_airflows(value: object) -> bool:
    return imports.needs_airflow(_home(value))


def _describe(value: object) -> str:
    if isinstance(value, type | types.FunctionType | types.ModuleType):
        return (
            f"the {'class' if isinstance(value, type) else type(value).__name__} {value.__name__}"
        )
    return f"a {type(value).__module__}.{type(value).__qualname__}".replace("builtins.", "")


def _parts(value: Any, names_in_code: Set[str]) -> Iterator[tuple[str, object]]:
    if isinstance(value, types.FunctionType):
        named = (name for code in imports.nested_code(value.__code__) for name in code.co_names)
        yield from ((n, value.__globals__[n]) for n in named if n in value.__globals__)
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
