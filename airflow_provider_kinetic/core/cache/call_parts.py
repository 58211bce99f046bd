"""The parts of a key that come from the call: its function, arguments, helpers and globals."""

from __future__ import annotations

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from airflow_provider_kinetic.core.cache.values import ValueHasher
from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.core.packaging import imports
from airflow_provider_kinetic.core.packaging.call import Call, CommandCall, FunctionCall, PackedCall
from airflow_provider_kinetic.core.packaging.pickling import steps
from airflow_provider_kinetic.core.packaging.pickling.source_modules import SourceModule
from airflow_provider_kinetic.runtime.definitions import on_demand
from airflow_provider_kinetic.runtime.definitions.statements import Statement

# Code that uses one of these may fetch any definition of its file by a name that it computes.
_LOOKS_UP_NAMES = {"modules", "import_module", "__import__"}


class CallParts:
    """Collects a digest for each name that the job defines, by the plan that rebuilds its code."""

    def __init__(self, hasher: ValueHasher) -> None:
        # The modules that statements outside the plan import.
        self.imports: set[str] = set()
        self._hasher = hasher
        self._digests: dict[str, list[str]] = defaultdict(list)
        # For each rebuilt module, the names that the plan binds, and the worker's other values.
        self._prepared: dict[SourceModule, tuple[set[str], dict[str, object]]] = {}
        self._statements: dict[Statement, str] = {}

    @property
    def parts(self) -> dict[str, str]:
        parts = {name: digest(*digests) for name, digests in self._digests.items()}
        # Only the order of statements that are run has an effect, as on a registry of classes.
        if len(self._statements) > 1:
            parts["the order of the definitions"] = digest(*self._statements.values())
        return parts

    def add_call(self, call: Call, packed: PackedCall) -> None:
        if isinstance(call, CommandCall):
            self._add("the command", call.as_function().args)
        else:
            self._add(f"`{getattr(call.function, '__name__', 'function')}`", call.function)
            for name, value in _named_arguments(call):
                self._add(f"the argument `{name}`", value)
            self._add("the order of the arguments", (len(call.args), *call.kwargs))
        for step in packed.plan:
            self._add_step(step)

    def add_unplanned(self, *, has_inputs: bool) -> None:
        """Add the definitions that a job makes only when it is asked for one by name.

        :param has_inputs: Whether the call has a ``Data``, which may be a model of any class.
        """
        mentions = self._hasher.mentions
        for module in self._prepared:
            definitions = (s for s in module.source.statements if s.is_definition)
            wanted = [
                statement
                for statement in definitions
                if not module.source.is_task(statement) and not _builds_dag(statement, module)
                if statement.names & mentions.words
                or mentions.names & _LOOKS_UP_NAMES
                or (has_inputs and _may_be_in_a_model(statement))
            ]
            self._add_on_demand(module, {name for each in wanted for name in each.names}, ())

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
            case steps.Repeat(module, statement, values):
                self._add(_title(statement), values)
                self._prepared[module][0].update(values)
                self._add_on_demand(module, (), [statement])
            case steps.ChangeModule(module_name, path, name, value):
                self._add(f"`{'.'.join([module_name, *path, name])}`", value)
            case steps.SetAttributes(_, statement, path, values, deleted):
                self._add(_title(statement), (path, values, deleted))
            case steps.Refill(name, target, contents):
                self._add(f"`{name}`", (target, contents))
            case steps.ImportSubmodules():
                pass  # That depends on what the worker has loaded.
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
        self._hasher.mentions.add_tree(tree)
        package = module.namespace.get("__package__") or ""
        found = imports.of_code(module.source.compile(statement), package)
        self.imports.update(each.module for each in found)
        self._statements[statement] = name = _title(statement)
        self._digests[name].append(digest(module.job_name, ast.dump(tree)))
        return name

    def _add(self, name: str, value: object) -> None:
        self._digests[name].append(self._hasher.digest(name, value))


def _title(statement: Statement) -> str:
    return f"`{min(statement.names) if statement.names else ast.unparse(statement.node)[:60]}`"


def _may_be_in_a_model(statement: Statement) -> bool:
    return isinstance(statement.node, ast.ClassDef) or bool(statement.registrars)


def _builds_dag(statement: Statement, module: SourceModule) -> bool:
    """Return whether a definition uses Airflow, so that no job can run it."""
    return bool(module.source.names_read(statement) & module.source.imported_as("airflow"))


def _named_arguments(call: FunctionCall) -> list[tuple[str, object]]:
    names: list[str] = []
    with suppress(ValueError):  # Some built-in functions have no signature.
        names = list(inspect.signature(call.function).parameters)
    names += map(str, range(len(names) + 1, len(call.args) + 1))
    return [*zip(names, call.args, strict=False), *call.kwargs.items()]
