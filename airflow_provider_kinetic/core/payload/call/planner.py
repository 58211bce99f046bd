"""Planning how a job rebuilds the parts of its modules that a call needs.

Starting from the call, the planner follows the globals that code reads. A class or a decorated
function is made by running its statement again, so that decorators and metaclasses do their work in
the job. Any other global is bound to the worker's value, and top-level settings are repeated.
All this happens in the file's order. What a step refers to is found by pickling it on trial.

A definition that would not do in the job what it did on the worker is not run. What it made is then
pickled by value, and the planner starts again.
"""

from __future__ import annotations

import ast
import builtins
import copy
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field

from airflow_provider_kinetic.core.payload import imports
from airflow_provider_kinetic.core.payload.call import (
    effects,
    imported_modules,
    steps,
    top_level,
    unnamed_definitions,
    worker_state,
)
from airflow_provider_kinetic.core.payload.call.effects import Code
from airflow_provider_kinetic.core.payload.call.pickler import (
    JobContext,
    JobPickler,
    LimitedFile,
    TooLarge,
)
from airflow_provider_kinetic.core.payload.call.references import (
    FIRST,
    LAST,
    Global,
    InJob,
    Order,
    References,
    Rerun,
)
from airflow_provider_kinetic.core.payload.call.source_modules import SourceModule
from airflow_provider_kinetic.core.payload.call.top_level import TopLevel
from airflow_provider_kinetic.exceptions import PackagingError
from airflow_provider_kinetic.runtime.definitions import actions, code_objects
from airflow_provider_kinetic.runtime.definitions.statements import Function, Statement, dotted
from airflow_provider_kinetic.runtime.user import airflow_exceptions


@dataclass(frozen=True)
class Plan:
    """What a job unpickles ahead of a call, and the modules that the two may import."""

    steps: list[steps.Step]
    imports: set[str]
    # The names of the worker's variables that top-level code has set or read.
    variables: set[str]


@dataclass
class _Batch:
    """Steps that the job takes together, or the reason why they cannot be pickled."""

    order: Order
    steps: list[steps.Step] = field(default_factory=list)
    references: References = field(default_factory=References)
    error: Exception | None = None


class Planner:
    """Makes the plan for a value, or raises the error that pickling a part of it gave."""

    def __init__(self, context: JobContext) -> None:
        # Every name and string in the code that has been looked at.
        self.words: set[str] = set()
        self._context, self._modules = context, context.modules
        self._batches: dict[Global | Rerun, _Batch] = {}
        # A registry holds classes whose statements add to it. It starts as its assignment makes it.
        self._initial_values: dict[Global, Rerun] = {}
        # The globals that statements may change when they run again.
        self._used_by_reruns: set[Global] = set()
        self._variables: set[str] = set()

    def plan(self, value: object) -> Plan:
        while True:
            needed, planned = self._explore(value)
            self.words |= needed.words
            if not (self._share_objects(needed) or self._check_reruns(needed)):
                break
            self._batches.clear()
        for batch in planned:
            if batch.error:
                raise batch.error
        if airflow_exceptions.__name__ in needed.imports and not self._context.has_airflow:
            planned.insert(0, _Batch(FIRST, [steps.InstallAirflowExceptions()]))
        planned += self._undo_reruns(needed)
        for module in sorted(needed.rebuilt, key=SourceModule.sort_key):
            used = self._modules.sources.reachable(needed.imports)
            has_run = TopLevel.of(module, self._modules, used)[0].statements
            unnamed = unnamed_definitions.steps_for(module, has_run, needed, used)
            planned += (_Batch(order, [step]) for order, step in unnamed)
        ordered = sorted(planned, key=lambda batch: batch.order)
        return Plan(
            [step for each in ordered for step in each.steps], needed.imports, self._variables
        )

    def _explore(self, value: object) -> tuple[References, list[_Batch]]:
        """Return all that a value needs, directly or not, and the steps that provide it."""
        needed = self._references_of(value)
        # To explain a failure, a part of the call is planned alone, without the code that uses it.
        needed.words |= self.words
        planned: dict[Global | Rerun, list[_Batch]] = {}
        while True:
            for module in needed.modules:
                names = needed.words & module.namespace.keys() - code_objects.MODULE_ATTRIBUTES
                needed.globals.update(Global(module, name) for name in names)
            batches: list[_Batch] = []
            new = (needed.globals | self._reruns_for(needed)) - planned.keys()
            for item in sorted(new, key=_sort_key):
                restored = self._restore_attributes(item) if item in needed.reruns else []
                planned[item] = [self._batch_for(item), *restored]
                batches += planned[item]
            # Settings come last, as finding them means reading the user's modules.
            settings = [] if batches else list(self._settings(needed))
            has_grown = [needed.update(batch.references) for batch in batches + settings]
            if not batches and not any(has_grown):
                return needed, [*(batch for each in planned.values() for batch in each), *settings]

    def _reruns_for(self, needed: References) -> set[Rerun]:
        """Return the statements that are referred to, and those that start a needed registry."""
        registries = needed.globals.intersection(self._initial_values)
        return needed.reruns | {self._initial_values[item] for item in registries}

    def _batch_for(self, item: Global | Rerun) -> _Batch:
        if item not in self._batches:
            self._batches[item] = self._bind(item) if isinstance(item, Global) else self._run(item)
        return self._batches[item]

    def _batch(self, order: Order, step: steps.Step) -> _Batch:
        """Return a step at this place, or as soon after it as its values can be loaded."""
        try:
            references = self._references_of(step)
        except TooLarge:
            raise
        except Exception as error:
            return _Batch(order, error=error)
        made = (each.order._replace(is_after=True) for each in references.reruns)
        return _Batch(max([order, *made]), [step], references)

    def _references_of(self, value: object) -> References:
        pickler = JobPickler(LimitedFile(keep=False), self._context)
        pickler.dump(value)
        return pickler.references

    def _loads_before(self, order: Order, value: object) -> bool:
        batch = self._batch(FIRST, steps.Refill(None, value))
        return not batch.error and batch.order < order

    def _bind(self, item: Global) -> _Batch:
        value = item.value
        if not self._context.has_airflow and _is_airflow_for_exceptions(item):
            value = InJob(airflow_exceptions.import_package)
        if origin := self._modules.imported.get(id(value)):
            # The pickler is never asked how to pickle a list, a set or a dict.
            value = InJob(actions.import_object, *origin)
        batch = self._batch(item.order, steps.Bind(item.module, item.name, value))
        batch.references.imports.update(origin[:1] if origin else ())
        return batch

    def _run(self, rerun: Rerun) -> _Batch:
        module, statement, order = rerun.module, rerun.statement, rerun.order
        computed = worker_state.computed_values(statement.node, module.product_of(statement))
        values = {where: value for where, value in computed if self._loads_before(order, value)}
        code = module.source.compile(statement, values)
        names = code_objects.global_names(code_objects.nested(code)) & module.namespace.keys()
        pickler = JobPickler(LimitedFile(keep=False), self._context)
        try:
            pickler.note_code(code, module.namespace.get("__package__") or "")
        except Exception as error:
            return _Batch(order, error=error)
        read = [module.namespace[name] for name in names]
        submodules = self._modules.submodules(read, pickler.references.words)
        batch = self._batch(order, steps.Run(module, statement, values, submodules))
        batch.references.update(pickler.references)
        batch.references.imports.update(submodules)
        batch.references.globals.update(Global(module, name) for name in names)
        return batch

    def _restore_attributes(self, rerun: Rerun) -> Iterator[_Batch]:
        """Give what a statement made the attributes that were set or deleted afterwards."""
        module, statement = rerun.module, rerun.statement
        stored = module.source.stored_attributes(min(statement.names))
        for found in worker_state.changes(statement.node, module.product_of(statement), stored, []):
            values = {n: v for n, v in found.maybe_set.items() if self._loads_before(LAST, v)}
            values |= found.certainly_set
            if values or found.deleted:
                step = steps.SetAttributes(module, statement, found.path, values, found.deleted)
                yield self._batch(LAST, step)

    def _settings(self, needed: References) -> Iterator[_Batch]:
        """Yield what the top level of the user's files has done, as far as the job needs it."""
        used = self._modules.sources.reachable(needed.imports)
        changes: dict[str, list[_Batch]] = {}
        for module in self._modules.imported_among(used):
            for statement in module.source.statements:
                code = Code(module, [statement]).with_functions(self._modules)
                self._variables |= effects.variables_read(code)
            found = imported_modules.changes(module, self._modules)
            batches = ((self._batch(FIRST, step), is_certain) for step, is_certain in found)
            changes[module.worker_name] = [b for b, certain in batches if certain or not b.error]
        has_run: list[Code] = []
        for module in self._modules.files_that_ran(needed.rebuilt):
            for scope in TopLevel.of(module, self._modules, used):
                for statement in scope.statements:
                    has_run += (code := scope.code(statement))
                    self._variables |= effects.variables_set(code)
                    if module.worker_name not in changes:
                        yield from self._repeat(scope, statement, changes)
        for batch in (batch for each in changes.values() for batch in each):
            yield _Batch(LAST, batch.steps, batch.references, batch.error)
        yield from (self._batch(LAST, step) for step in top_level.states(has_run))

    def _repeat(
        self, scope: TopLevel, statement: Statement, changes: dict[str, list[_Batch]]
    ) -> Iterator[_Batch]:
        """Repeat a statement's settings, and its changes to modules that later imports may read."""
        code = scope.code(statement)
        order = LAST if scope.function else Rerun(scope.module, statement).order
        target = code[0].full_name(statement.target) if statement.target else ""
        for name in (name for name in changes if effects.is_under(target, [name])):
            yield from (_Batch(order, each.steps) for each in changes[name] if each.order < order)
        try:
            step = scope.repeat(statement)
        except PackagingError as error:
            step = None
            yield _Batch(order, error=error)
        if step and not (batch := self._batch(order, step)).error:
            code = scope.whole(step.statement)
            self._variables |= effects.variables_read(code)
            if step.is_needed and not step.waits_for:
                named = [each.full_name(name) for each in code for name in each.names]
                named += (each.module.worker_name for each in code if each.module != scope.module)
                batch.references.imports.update(filter(self._modules.is_imported, named))
            yield batch
        elif step and step.is_needed:
            yield _Batch(order, error=scope.refusal(statement, "one of its values cannot travel"))

    def _share_objects(self, needed: References) -> bool:
        """Have the job import objects from the user's modules, and return whether any is new.

        A copy would part an object from the module's own code. But a job does not import a module
        only for a table of constants, as it may lack that module's dependencies.
        """
        modules = self._modules
        reached, count = modules.sources.reachable(needed.imports), len(modules.imported)
        for item in needed.globals:
            origin = item.module.import_of(item.name)
            if not origin or not modules.sources.file_of(origin[0]) or modules.get(origin[0]):
                continue
            is_wanted = origin[0] in reached and imported_modules.has_identity(item.value)
            if is_wanted or self._batch_for(item).error:
                modules.imported.setdefault(id(item.value), origin)
        return len(modules.imported) > count

    def _check_reruns(self, needed: References) -> bool:
        """Rule out the statements that cannot run, and return whether the plan must change."""
        count = len(self._initial_values)
        refused = {rerun for rerun in self._reruns_for(needed) if not self._can_run(rerun)}
        self._context.by_value |= refused
        self._initial_values = {
            item: rerun for item, rerun in self._initial_values.items() if rerun not in refused
        }
        return bool(refused) or len(self._initial_values) > count

    def _can_run(self, rerun: Rerun) -> bool:
        module, batch = rerun.module, self._batch_for(rerun)
        if batch.error:
            return False
        [step] = batch.steps
        assert isinstance(step, steps.Run)
        at_once = list(code_objects.run_at_once(module.source.compile(step.statement, step.values)))
        names = set(filter(str.isidentifier, code_objects.global_names(at_once)))  # No placeholder.
        if not all(_is_as_it_was(rerun, name) for name in names):
            return False
        read = [Global(module, name) for name in names & module.namespace.keys()]
        functions = [each.value for each in read if type(each.value) is types.FunctionType]
        at_once += (each.__code__ for each in functions if self._modules.get(str(each.__module__)))
        reads_worker = any(unnamed_definitions.READS_WORKER & {*each.co_names} for each in at_once)
        return not reads_worker and self._provide(read, batch.order)

    def _provide(self, read: list[Global], order: Order) -> bool:
        """Return whether some globals, and all that they lead to, can be bound before a place."""
        pending: list[Global | Rerun] = list(read)
        seen: set[Global | Rerun] = set()
        while pending:
            item = pending.pop()
            if item in seen or item.order >= order:  # The worker did not have it by then either.
                continue
            seen.add(item)
            if (batch := self._batch_for(item)).error:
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

    def _undo_reruns(self, needed: References) -> Iterator[_Batch]:
        """Put back the worker's values, in which the statements' own changes are already made."""
        for item in sorted(self._used_by_reruns & needed.globals, key=_sort_key):
            value = item.value
            if type(value) in (list, set, dict) and id(value) not in self._modules.imported:
                yield _Batch(LAST, [steps.Refill(value, copy.copy(value))])
            if item.name in item.module.source.rebound_by_functions:
                yield _Batch(LAST, self._batch_for(item).steps)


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


def _is_airflow_for_exceptions(item: Global) -> bool:
    """Return whether a global is the package ``airflow``, and functions read its exceptions."""
    if item.value is not sys.modules.get("airflow", item):
        return False
    functions = (node for node in ast.walk(item.module.source.tree) if isinstance(node, Function))
    reads = (node for each in functions for node in ast.walk(each))
    paths = {".".join(dotted(node)) for node in reads if isinstance(node, ast.Attribute)}
    return bool(paths & imports.STAND_INS)


def _sort_key(item: Global | Rerun) -> tuple[Order, str, str]:
    return item.order, item.module.job_name, getattr(item, "name", "")
