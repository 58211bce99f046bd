"""The parts of a key that come from the call: its function, arguments, helpers and globals."""

from __future__ import annotations

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePath

from airflow_provider_kinetic.core.cache.values import ValueHasher
from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.core.payload.call import steps
from airflow_provider_kinetic.core.payload.call.packing import (
    Call,
    CommandCall,
    FunctionCall,
    PackedCall,
)
from airflow_provider_kinetic.core.payload.call.source_modules import SourceModule
from airflow_provider_kinetic.runtime.definitions import on_demand
from airflow_provider_kinetic.runtime.definitions.statements import Statement


class CallParts:
    """Collects a digest for each name that the job defines, by the plan that rebuilds its code."""

    def __init__(self, call: Call, packed: PackedCall, hasher: ValueHasher) -> None:
        self._hasher = hasher
        self._digests: dict[str, list[str]] = defaultdict(list)
        # For each rebuilt module, the names that the plan binds, and the worker's other values.
        self._prepared: dict[SourceModule, tuple[set[str], dict[str, object]]] = {}
        self._statements: dict[Statement, str] = {}
        if isinstance(call, CommandCall):
            self._add("the command", call.as_function().args, is_argument=True)
        else:
            for name, value in _named_arguments(call):
                self._add(f"the argument `{name}`", value, is_argument=True)
            self._add(f"`{getattr(call.function, '__name__', 'function')}`", call.function)
            self._add("the order of the arguments", (len(call.args), *call.kwargs))
        for step in packed.plan:
            self._add_step(step)

    @property
    def parts(self) -> dict[str, str]:
        parts = {name: digest(*digests) for name, digests in self._digests.items()}
        # Only the order of statements that are run has an effect, as on a registry of classes.
        if len(self._statements) > 1:
            parts["the order of the definitions"] = digest(*self._statements.values())
        return parts

    def whole_modules(self) -> dict[SourceModule, str]:
        """Return a digest of all that a job could define of each module that it rebuilds."""
        return {
            module: self._hasher.digest(module.job_name, (ast.dump(module.source.tree), values))
            for module, (_, values) in self._prepared.items()
        }

    def _add_step(self, step: steps.Step) -> None:
        match step:
            case steps.Prepare(module, planned, values):
                self._prepared[module] = set(planned), dict(values)
            case steps.Bind(module, name, value):
                self._add(f"`{name}`", (module, value))
            case steps.Run(module, statement, computed):
                name = self._add_statement(module, statement)
                self._add(name, [computed[position] for position in sorted(computed)])
            case steps.Define(module, names, statements):
                self._add_on_demand(module, names, statements)
            case steps.Repeat(module, statement, values, local):
                self._add(_title(statement), (values, local))
                self._prepared[module][0].update(values, local)
                self._add_on_demand(module, (), [statement])
            case steps.ChangeModule(module_name, path, name, value):
                self._add(f"`{'.'.join([module_name, *path, name])}`", value)
            case steps.SetAttributes(_, statement, path, values, deleted):
                self._add(_title(statement), (path, values, deleted))
            case steps.SetState(module_name, state):
                self._add(f"the state of `{module_name}`", state)
            case steps.Refill():
                pass  # The step that binds the global has the same value.
            case _:
                self._add("the call", step)

    def _add_on_demand(
        self, module: SourceModule, names: Iterable[str], statements: Iterable[Statement]
    ) -> None:
        planned, values = self._prepared[module]
        needs = on_demand.needs_of(
            module.source, names, statements, (planned | values.keys()).__contains__
        )
        for statement in needs.statements:
            if statement not in self._statements:
                self._add_statement(module, statement)
        for name in sorted(needs.names & values.keys()):
            self._add(f"`{name}`", values[name])

    def _add_statement(self, module: SourceModule, statement: Statement) -> str:
        """Add a statement's syntax tree, and return the name of its part."""
        tree = module.source.as_run(statement)
        self._statements[statement] = name = _title(statement)
        self._digests[name].append(digest(module.job_name, ast.dump(tree)))
        return name

    def _add(self, name: str, value: object, *, is_argument: bool = False) -> None:
        self._digests[name].append(self._hasher.digest(name, value, is_argument=is_argument))


def _title(statement: Statement) -> str:
    return f"`{min(statement.names) if statement.names else ast.unparse(statement.node)[:60]}`"


def _named_arguments(call: FunctionCall) -> list[tuple[str, object]]:
    """Return the arguments by name, with the defaults that may be paths."""
    parameters: list[inspect.Parameter] = []
    with suppress(ValueError):  # Some built-in functions have no signature.
        parameters = list(inspect.signature(call.function).parameters.values())
    names = [each.name for each in parameters]
    names += map(str, range(len(names) + 1, len(call.args) + 1))
    given = [*zip(names, call.args, strict=False), *call.kwargs.items()]
    defaults = ((each.name, each.default) for each in parameters if each.name not in dict(given))
    return [*given, *(each for each in defaults if isinstance(each[1], str | PurePath))]
