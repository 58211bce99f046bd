"""The steps by which a job rebuilds its modules. Unpickling a step takes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_provider_kinetic.core.packaging.pickling.source_modules import SourceModule
from airflow_provider_kinetic.runtime.definitions import actions
from airflow_provider_kinetic.runtime.definitions.rebuilt_module import RebuiltModule
from airflow_provider_kinetic.runtime.definitions.rewriting import Position
from airflow_provider_kinetic.runtime.definitions.statements import Statement
from airflow_provider_kinetic.runtime.user import airflow_exceptions


class Step:
    """One thing that a job does before it loads the call."""


class InstallAirflowExceptions(Step):
    """Make the stand-ins for Airflow's exceptions importable."""

    def __reduce__(self) -> Any:
        return airflow_exceptions.install, ()


@dataclass
class Prepare(Step):
    """Tell a module how to define the names that the plan leaves out."""

    module: SourceModule
    planned: list[str]
    # The worker's values of names that definitions outside the plan read.
    values: Mapping[str, object]
    # The names whose statements must not run in the job.
    worker_only: list[str]

    def __reduce__(self) -> Any:
        return RebuiltModule.prepare, (self.module, self.planned, self.values, self.worker_only)


@dataclass
class Bind(Step):
    """Bind a global to the worker's value."""

    module: SourceModule
    name: str
    value: object

    def __reduce__(self) -> Any:
        return RebuiltModule.bind, (self.module, self.name, self.value)


@dataclass
class ImportSubmodules(Step):
    """Import the submodules that the worker has loaded and a statement may reach."""

    names: list[str]

    def __reduce__(self) -> Any:
        return actions.import_if_present, (self.names,)


@dataclass
class Run(Step):
    """Run a definition, with the worker's values for its computed defaults and attributes."""

    module: SourceModule
    statement: Statement
    values: Mapping[Position, object]

    def __reduce__(self) -> Any:
        return RebuiltModule.run, (self.module, self.statement.index, self.values)


@dataclass
class Define(Step):
    """Define what the call may use without naming it, from the source alone."""

    module: SourceModule
    names: list[str]
    statements: list[Statement]

    def __reduce__(self) -> Any:
        indices = [statement.index for statement in self.statements]
        return RebuiltModule.define, (self.module, self.names, indices)


@dataclass
class Repeat(Step):
    """Run a top-level statement again for its effect, with the definitions that it uses."""

    module: SourceModule
    statement: Statement
    # The worker's values of the variables that it reads.
    values: Mapping[str, object]


@dataclass
class SetAttributes(Step):
    """Give what a definition made the attributes that were set or deleted afterwards."""

    module: SourceModule
    statement: Statement
    # The attributes that lead to a class inside it.
    path: list[str]
    values: Mapping[str, object]
    deleted: list[str]

    def __reduce__(self) -> Any:
        owner = (self.module, self.statement.index, self.path)
        return actions.set_attributes, (*owner, self.values, self.deleted)


@dataclass
class Refill(Step):
    """Give a global's object the worker's contents, and keep its identity."""

    name: str
    target: object
    contents: object

    def __reduce__(self) -> Any:
        return actions.refill, (self.target, self.contents)


@dataclass
class ChangeModule(Step):
    """Give a name in a module that the job imports the worker's value."""

    module: str
    # The class or object in the module, if the name is an attribute of one.
    path: tuple[str, ...]
    name: str
    value: object

    def __reduce__(self) -> Any:
        return actions.change_module, (self.module, self.path, self.name, self.value)
