"""Planning how a job rebuilds the parts of its modules that a call needs.

Starting from the call, the planner follows the globals that code reads. A class or a decorated
function is made by running its statement again, so that decorators and metaclasses do their work in
the job. Any other global is bound to the worker's value. All this happens in the file's order.

A statement that would not do in the job what it did on the worker is not run. What it made is then
pickled by value, and the planner starts again.
"""

from __future__ import annotations

import builtins
import copy
import sys
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from airflow_provider_kinetic.core.packaging.pickling import (
    imported_modules,
    steps,
    unnamed_definitions,
)
from airflow_provider_kinetic.core.packaging.pickling.pickler import JobContext
from airflow_provider_kinetic.core.packaging.pickling.references import (
    Global,
    References,
    Rerun,
)
from airflow_provider_kinetic.core.packaging.pickling.source_modules import SourceModule
from airflow_provider_kinetic.core.packaging.pickling.step_builder import (
    FIRST,
    LAST,
    Batch,
    Order,
    StepBuilder,
)
from airflow_provider_kinetic.runtime.definitions import code_objects
from airflow_provider_kinetic.runtime.user import airflow_exceptions


@dataclass(frozen=True)
class Plan:
    """What a job unpickles ahead of a call, and the modules that the two may import."""

    steps: list[steps.Step]
    imports: set[str]


class Planner:
    """Makes the plan for a value, or raises the error that pickling a part of it gave."""

    def __init__(self, context: JobContext) -> None:
        # Every name and string in the code that has been looked at.
        self.words: set[str] = set()
        self._context = context
        self._builder = StepBuilder(context)
        self._cache: dict[tuple[str, object], Batch] = {}
        # A registry holds classes whose statements add to it. It starts as its assignment makes it.
        self._initial_values: dict[Global, Rerun] = {}
        # The globals that statements may change when they run again.
        self._used_by_reruns: set[Global] = set()

    def plan(self, value: object) -> Plan:
        while True:
            needed, planned = self._explore(value)
            self.words |= needed.words
            if not (self._share_objects(needed) or self._check_reruns(needed)):
                break
            self._cache.clear()
        for batch in planned:
            if batch.error:
                raise batch.error
        modules = sorted(needed.rebuilt, key=lambda module: (module.order, module.job_name))
        planned = [
            *self._setup_steps(modules, needed),
            *planned,
            *self._undo_reruns(needed),
            *(each for module in modules for each in self._unnamed_steps(module, needed)),
        ]
        ordered = sorted(planned, key=lambda batch: batch.order)
        return Plan([step for batch in ordered for step in batch.steps], needed.imports)

    def _explore(self, value: object) -> tuple[References, list[Batch]]:
        """Return all that a value needs, directly or not, and the steps that provide it."""
        needed = self._builder.references_of(value)
        # To explain a failure, a part of the call is planned alone, without the code that uses it.
        needed.words |= self.words
        planned: dict[tuple[str, object], Batch] = {}
        while True:
            for module in needed.modules:
                names = needed.words & module.namespace.keys() - code_objects.MODULE_ATTRIBUTES
                needed.globals.update(Global(module, name) for name in names)
            new = [each for each in self._wanted(needed) if _key(*each) not in planned]
            # Settings come last, as finding them means reading the user's modules.
            new = new or [each for each in self._settings(needed) if _key(*each) not in planned]
            if not new:
                return needed, list(planned.values())
            for make, subject in new:
                planned[_key(make, subject)] = batch = self._batch(make, subject)
                needed.update(batch.references)

    def _wanted(self, needed: References) -> Iterator[tuple[Callable[[Any], Batch], object]]:
        builder, modules = self._builder, self._context.modules
        for item in sorted(needed.globals, key=lambda item: (item.module.order, item.name)):
            yield builder.bind, item
            if item in self._initial_values:
                yield builder.run, self._initial_values[item]
            origin = modules.imported.get(id(item.value))
            if origin and modules.sources.file_of(origin[0]):
                yield builder.restore_imported, item
        for rerun in sorted(needed.reruns, key=Order.of_rerun):
            yield builder.run, rerun
            yield builder.restore_attributes, rerun

    def _settings(self, needed: References) -> Iterator[tuple[Callable[[Any], Batch], object]]:
        modules = self._context.modules
        for name in sorted(modules.sources.reachable(needed.imports) & sys.modules.keys()):
            if modules.sources.file_of(name) and not modules.get(name):
                for setting in imported_modules.changed_settings(name, modules):
                    yield self._builder.restore_setting, setting

    def _batch(self, make: Callable[[Any], Batch], subject: object) -> Batch:
        if (key := _key(make, subject)) not in self._cache:
            self._cache[key] = make(subject)
        return self._cache[key]

    def _share_objects(self, needed: References) -> bool:
        """Have the job import objects from the user's modules, and return whether any is new.

        A copy would part an object from the module's own code. But a job does not import a module
        only for a table of constants, as it may lack that module's dependencies.
        """
        modules = self._context.modules
        reached, count = modules.sources.reachable(needed.imports), len(modules.imported)
        for item in needed.globals:
            origin = item.module.import_of(item.name)
            if not origin or not modules.sources.file_of(origin[0]) or modules.get(origin[0]):
                continue
            is_wanted = origin[0] in reached and imported_modules.has_identity(item.value)
            if is_wanted or self._batch(self._builder.bind, item).error:
                modules.imported.setdefault(id(item.value), origin)
        return len(modules.imported) > count

    def _check_reruns(self, needed: References) -> bool:
        """Rule out the statements that cannot run, and return whether the plan must change."""
        initial = {self._initial_values[item] for item in needed.globals & {*self._initial_values}}
        count = len(self._initial_values)
        refused = {rerun for rerun in needed.reruns | initial if not self._can_run(rerun)}
        self._context.by_value |= refused
        self._initial_values = {
            item: rerun for item, rerun in self._initial_values.items() if rerun not in refused
        }
        return bool(refused) or len(self._initial_values) > count

    def _can_run(self, rerun: Rerun) -> bool:
        batch = self._batch(self._builder.run, rerun)
        names = code_objects.global_names(batch.code_run_at_once)
        names -= {name for name in names if not name.isidentifier()}  # Placeholders.
        if batch.error or not all(_is_as_it_was(rerun, name) for name in names):
            return False
        read = [Global(rerun.module, name) for name in names & rerun.module.namespace.keys()]
        helpers = [each.value.__code__ for each in read if self._is_own_function(each.value)]
        if any(
            unnamed_definitions.READS_WORKER & {*c.co_names}
            for c in batch.code_run_at_once + helpers
        ):
            return False
        return self._provide(read, batch.order)

    def _provide(self, read: list[Global], order: Order) -> bool:
        """Return whether some globals, and all that they lead to, can be bound before a batch."""
        pending: list[Global | Rerun] = list(read)
        seen: set[Global | Rerun] = set()
        while pending:
            item = pending.pop()
            first = Order.of_rerun(item) if isinstance(item, Rerun) else Order.of_global(item)
            if item in seen or first >= order:  # The worker did not have it by then either.
                continue
            seen.add(item)
            make = self._builder.run if isinstance(item, Rerun) else self._builder.bind
            batch = self._batch(make, item)
            if batch.error:
                return False
            if isinstance(item, Global) and batch.order > order:
                if not (initial := self._assignment_of(item)):
                    return False
                self._initial_values[item] = initial
                pending.append(initial)
                continue
            if isinstance(item, Global):
                self._used_by_reruns.add(item)
            pending += [*batch.references.globals, *batch.references.reruns]
        return True

    def _assignment_of(self, item: Global) -> Rerun | None:
        bindings = item.module.source.bindings(item.name)
        if len(bindings) != 1 or not bindings[0].assigned or bindings[0].is_in_loop:
            return None
        rerun = Rerun(item.module, bindings[0])
        return None if rerun in self._context.by_value else rerun

    def _is_own_function(self, value: object) -> bool:
        is_function = type(value) is types.FunctionType
        return is_function and bool(self._context.modules.get(str(value.__module__)))

    def _undo_reruns(self, needed: References) -> Iterator[Batch]:
        """Put back the worker's values, in which the statements' own changes are already made."""
        for item in sorted(self._used_by_reruns & needed.globals, key=Order.of_global):
            value, source = item.value, item.module.source
            if type(value) in (list, set, dict) and id(value) not in self._context.modules.imported:
                yield Batch(LAST, [steps.Refill(item.name, value, copy.copy(value))])
            if item.name in source.rebound_by_functions:
                yield Batch(LAST, self._batch(self._builder.bind, item).steps)

    def _setup_steps(self, modules: list[SourceModule], needed: References) -> Iterator[Batch]:
        if airflow_exceptions.__name__ in needed.imports and not self._context.has_airflow:
            yield Batch(FIRST, [steps.InstallAirflowExceptions()])
        for module in modules:
            planned = _planned_names(module, needed)
            values, withheld = unnamed_definitions.on_demand_values(module, planned)
            call = steps.Prepare(module, sorted(planned), values, sorted(withheld))
            yield Batch(FIRST, [call])

    def _unnamed_steps(self, module: SourceModule, needed: References) -> Iterator[Batch]:
        """Yield the steps that define what the call may use without naming it."""
        planned = _planned_names(module, needed)
        reruns = [rerun.statement for rerun in needed.reruns if rerun.module is module]
        reached = self._context.modules.sources.reachable(needed.imports)
        for statement in unnamed_definitions.registrations(module, planned, reruns, reached):
            order = Order.of_rerun(Rerun(module, statement))
            yield Batch(order, [steps.Define(module, [], [statement])])
        for name in sorted(
            unnamed_definitions.named_in_strings(module, reruns, needed.words) - planned
        ):
            order = Order.of_global(Global(module, name))
            yield Batch(order, [steps.Define(module, [name], [])])


def _key(make: Callable[[Any], Batch], subject: object) -> tuple[str, object]:
    return make.__name__, subject


def _planned_names(module: SourceModule, needed: References) -> set[str]:
    names = {item.name for item in needed.globals if item.module is module}
    return names.union(*(each.statement.names for each in needed.reruns if each.module is module))


def _is_as_it_was(rerun: Rerun, name: str) -> bool:
    """Return whether a name is still bound to the object that a statement read."""
    module = rerun.module
    bindings = module.source.bindings(name)
    if name not in module.namespace:
        return not bindings and hasattr(builtins, name)
    if name in module.source.rebound_by_functions:
        return False
    if all(each.is_import for each in bindings):
        return True
    return all(each.index < rerun.statement.index for each in bindings)
