"""What a pickle refers to outside itself, and the calls that it makes when it is loaded."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_provider_kinetic.core.payload.call.source_modules import SourceModule
from airflow_provider_kinetic.runtime.definitions.statements import Statement


class NeedsAirflow(Exception):
    """Raised for an object that can be pickled but needs Airflow to be unpickled."""


class InJob:
    """A function call that is made in the job. It unpickles as the call's result."""

    def __init__(self, function: Callable[..., Any], *args: object) -> None:
        self.function = function
        self.args = args

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, ...]]:
        return self.function, self.args


class Order(NamedTuple):
    """The place of a step in the plan."""

    module: int
    statement: int
    # What a statement made can be bound only once it has run.
    is_after: bool = False


FIRST = Order(-1, 0)
LAST = Order(sys.maxsize, 0)


@dataclass(frozen=True)
class Global:
    """A name that the job binds in one of its rebuilt modules."""

    module: SourceModule
    name: str

    @property
    def value(self) -> Any:
        return self.module.namespace[self.name]

    @property
    def order(self) -> Order:
        """When the file first binds it."""
        bindings = self.module.source.bindings(self.name) or self.module.source.bindings("*")
        return Order(self.module.order, bindings[0].index if bindings else -1, is_after=True)


@dataclass(frozen=True)
class Rerun:
    """A statement that the job runs again in one of its rebuilt modules."""

    module: SourceModule
    statement: Statement

    @property
    def order(self) -> Order:
        return Order(self.module.order, self.statement.index)


@dataclass
class References:
    """All that a job must have before it can load a pickle and run the code in it."""

    globals: set[Global] = field(default_factory=set)
    # The statements that make classes and functions which the pickle holds.
    reruns: set[Rerun] = field(default_factory=set)
    # The modules that the job rebuilds.
    rebuilt: set[SourceModule] = field(default_factory=set)
    # Those that the pickle holds as objects, so that code may read any attribute.
    modules: set[SourceModule] = field(default_factory=set)
    # The names of the modules that the job imports.
    imports: set[str] = field(default_factory=set)
    # Every name and string that occurs in the code.
    words: set[str] = field(default_factory=set)

    def update(self, other: References) -> bool:
        """Add the references of another pickle, and return whether any is new."""
        before = sum(map(len, vars(self).values()))
        for name, found in vars(other).items():
            getattr(self, name).update(found)
        return sum(map(len, vars(self).values())) > before
