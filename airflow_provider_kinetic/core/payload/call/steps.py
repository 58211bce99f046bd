"""The steps by which a job rebuilds its modules. Unpickling a step takes it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from airflow_provider_kinetic.core.payload.call.source_modules import SourceModule
from airflow_provider_kinetic.runtime.definitions import actions
from airflow_provider_kinetic.runtime.definitions.rebuilt_module import RebuiltModule
from airflow_provider_kinetic.runtime.definitions.rewriting import Position
from airflow_provider_kinetic.runtime.definitions.statements import Statement
from airflow_provider_kinetic.runtime.user import airflow_exceptions


class Step:
    """A call of ``action`` with the step's fields. A statement arrives as its index."""

    def __init_subclass__(cls, action: Callable[..., object]) -> None:
        _ACTIONS[cls] = action

    def __reduce__(self) -> Any:
        return _ACTIONS[type(self)], tuple(vars(self).values())


_ACTIONS: dict[type[Step], Callable[..., object]] = {}


class InstallAirflowExceptions(Step, action=airflow_exceptions.install):
    """Make the stand-ins for Airflow's exceptions importable."""


@dataclass
class Prepare(Step, action=RebuiltModule.prepare):
    """Tell a module how to define the names that the plan leaves out."""

    module: SourceModule
    planned: list[str]
    # The worker's values of names that definitions outside the plan read.
    values: Mapping[str, object]
    # The names whose statements must not run in the job.
    worker_only: list[str]


@dataclass
class Bind(Step, action=RebuiltModule.bind):
    """Bind a global to the worker's value."""

    module: SourceModule
    name: str
    value: object


@dataclass
class Run(Step, action=RebuiltModule.run):
    """Run a definition, with the worker's values for its computed defaults and attributes."""

    module: SourceModule
    statement: Statement
    values: Mapping[Position, object]
    # The submodules that the worker has loaded and the definition may reach.
    imports: list[str]


@dataclass
class Define(Step, action=RebuiltModule.define):
    """Define what the call may use without naming it, from the source alone."""

    module: SourceModule
    names: list[str]
    statements: list[Statement]


@dataclass
class Repeat(Step, action=actions.repeat):
    """Run a statement again for its effect, with the definitions that it uses."""

    module: SourceModule
    statement: Statement
    # The worker's values of the globals that it reads, and of the locals in a script's `main`.
    values: Mapping[str, object]
    local: Mapping[str, object]
    # The library whose import it waits for, if the job may never import that.
    waits_for: str | None
    # Whether the job fails if the statement does.
    is_needed: bool
    # Whether a process that `spawn` starts runs it too.
    is_for_children: bool

    def __reduce__(self) -> Any:
        action, (module, statement, *rest) = super().__reduce__()
        place = statement.index, statement.node.lineno, ast.unparse(statement.node)
        return action, (module, place, *rest)


@dataclass
class SetState(Step, action=actions.set_state):
    """Have a module's global generator or context go on from where the worker's stands."""

    module: str
    state: object


@dataclass
class SetAttributes(Step, action=actions.set_attributes):
    """Give what a definition made the attributes that were set or deleted afterwards."""

    module: SourceModule
    statement: Statement
    # The attributes that lead to a class inside it.
    path: list[str]
    values: Mapping[str, object]
    deleted: list[str]


@dataclass
class Refill(Step, action=actions.refill):
    """Give a global's list, set or dict the worker's contents, and keep its identity."""

    target: object
    contents: object


@dataclass
class ChangeModule(Step, action=actions.change_module):
    """Give a name in a module that the job imports the worker's value."""

    module: str
    # The class or object in the module, if the name is an attribute of one.
    path: tuple[str, ...]
    name: str
    value: object
