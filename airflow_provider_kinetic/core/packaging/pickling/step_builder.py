"""The single steps of a plan: binding a global, running a statement, and restoring state."""

from __future__ import annotations

import ast
import io
import sys
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from airflow_provider_kinetic.core.packaging import imports
from airflow_provider_kinetic.core.packaging.pickling import (
    imported_modules,
    plain_data,
    steps,
    worker_state,
)
from airflow_provider_kinetic.core.packaging.pickling.pickler import JobContext, JobPickler
from airflow_provider_kinetic.core.packaging.pickling.references import (
    Global,
    InJob,
    References,
    Rerun,
)
from airflow_provider_kinetic.core.packaging.pickling.source_modules import SourceModule
from airflow_provider_kinetic.core.packaging.pickling.steps import Step
from airflow_provider_kinetic.runtime.definitions import actions, code_objects
from airflow_provider_kinetic.runtime.definitions.statements import Function, dotted
from airflow_provider_kinetic.runtime.user import airflow_exceptions


class Order(NamedTuple):
    """The place of a step in the plan."""

    module: int
    statement: int
    # What a statement made can be bound only once it has run.
    is_after: bool = False

    @classmethod
    def of_rerun(cls, rerun: Rerun) -> Order:
        return cls(rerun.module.order, rerun.statement.index)

    @classmethod
    def of_global(cls, item: Global) -> Order:
        """Return when the file first binds a name."""
        source = item.module.source
        bindings = source.bindings(item.name) or source.bindings("*")
        return cls(item.module.order, bindings[0].index if bindings else -1, is_after=True)

    def or_later(self, references: References) -> Order:
        """Return the first place from this one on at which a pickle can be loaded."""
        return max([self, *(Order.of_rerun(r)._replace(is_after=True) for r in references.reruns)])


FIRST = Order(-1, 0)
LAST = Order(sys.maxsize, 0)


@dataclass
class Batch:
    """Steps that the job takes together, or the reason why they cannot be pickled."""

    order: Order
    steps: list[Step] = field(default_factory=list)
    references: References = field(default_factory=References)
    error: Exception | None = None
    # For a statement: the code that runs when it does, as opposed to its functions' bodies.
    code_run_at_once: list[types.CodeType] = field(default_factory=list)


class _Discard(io.RawIOBase):
    def write(self, data: Any) -> int:
        return memoryview(data).nbytes


class StepBuilder:
    """Makes steps, and finds out what each refers to by pickling it on trial."""

    def __init__(self, context: JobContext) -> None:
        self._context = context

    def references_of(self, value: object) -> References:
        """Return what a value refers to, or raise if it cannot be pickled."""
        pickler = self._trial_pickler()
        pickler.dump(value)
        return pickler.references

    def batch(self, order: Order, *steps: Step) -> Batch:
        """Return steps at this place, or as soon after it as their values can be loaded."""
        try:
            references = self.references_of(steps)
        except Exception as error:
            return Batch(order, error=error)
        return Batch(order.or_later(references), list(steps), references)

    def bind(self, item: Global) -> Batch:
        """Bind a global to the worker's value."""
        value = item.value
        if not self._context.has_airflow and _is_airflow_for_exceptions(item):
            value = InJob(airflow_exceptions.import_package)
        if origin := self._context.modules.imported.get(id(value)):
            # The pickler is never asked how to pickle a list, a set or a dict.
            value = InJob(actions.import_object, *origin)
        batch = self.batch(Order.of_global(item), steps.Bind(item.module, item.name, value))
        batch.references.imports.update(origin[:1] if origin else ())
        return batch

    def run(self, rerun: Rerun) -> Batch:
        """Run a statement, with the worker's values for its computed defaults and attributes."""
        module, statement, order = rerun.module, rerun.statement, Order.of_rerun(rerun)
        computed = worker_state.computed_values(statement.node, module.product_of(statement))
        values = {where: value for where, value in computed if self._loads_by(order, value)}
        code = module.source.compile(statement, values)
        names = code_objects.global_names(code_objects.nested(code)) & module.namespace.keys()
        pickler = self._trial_pickler()
        try:
            pickler.note_code(code, module.namespace.get("__package__") or "")
        except Exception as error:
            return Batch(order, error=error)
        submodules = self._submodules(module, names, pickler.references.words)
        batch = self.batch(
            order,
            steps.ImportSubmodules(submodules),
            steps.Run(module, statement, values),
        )
        batch.references.update(pickler.references)
        batch.references.imports.update(submodules)
        batch.references.globals.update(Global(module, name) for name in names)
        batch.code_run_at_once = list(code_objects.run_at_once(code))
        return batch

    def restore_attributes(self, rerun: Rerun) -> Batch:
        """Give what a statement made the attributes that were set or deleted afterwards."""
        module, statement = rerun.module, rerun.statement
        stored = module.source.stored_attributes(min(statement.names))
        changes = []
        for found in worker_state.changes(statement.node, module.product_of(statement), stored, []):
            values = self._picklable(found.maybe_set) | found.certainly_set
            if values or found.deleted:
                changes.append(
                    steps.SetAttributes(module, statement, found.path, values, found.deleted)
                )
        return self.batch(LAST, *changes)

    def restore_imported(self, item: Global) -> Batch:
        """Give an object that the job imports from the user's own module the worker's contents."""
        contents = imported_modules.contents_of(item.value)
        if contents is None or type(item.value) is object:
            return Batch(LAST)
        if not isinstance(item.value, list | set | dict):
            contents = self._picklable(contents)
        is_changed_here = bool(item.module.source.changes_to(item.name))
        imported = InJob(actions.import_object, *self._context.modules.imported[id(item.value)])
        # Statements that run again may read what the file put in, or add their own classes.
        order = Order.of_global(item) if is_changed_here else LAST
        batch = self.batch(order, steps.Refill(item.name, imported, contents))
        return Batch(LAST) if batch.error and not is_changed_here else batch

    def restore_setting(self, setting: imported_modules.Setting) -> Batch:
        """Repeat a change that the worker made in a module of the user's."""
        value = setting.value
        call = steps.ChangeModule(setting.module, setting.path, setting.name, value)
        batch = self.batch(FIRST if plain_data.is_scalar(value) else LAST, call)
        return Batch(LAST) if batch.error and not setting.is_assigned else batch

    def _trial_pickler(self) -> JobPickler:
        return JobPickler(_Discard(), self._context)  # type: ignore[arg-type]

    def _loads_by(self, order: Order, value: object) -> bool:
        try:
            return FIRST.or_later(self.references_of(value)) < order
        except Exception:
            return False

    def _picklable(self, values: Mapping[str, object]) -> dict[str, object]:
        return {name: value for name, value in values.items() if self._loads_by(LAST, value)}

    def _submodules(self, module: SourceModule, names: Iterable[str], words: set[str]) -> list[str]:
        """Return the loaded submodules that code may reach, as ``xml.dom`` is through ``xml``."""
        values = (module.namespace[name] for name in names)
        pending = [each.__name__ for each in values if type(each) is types.ModuleType]
        found: set[str] = set()
        while pending:
            parent = pending.pop()
            children = {f"{parent}.{word}" for word in words} & sys.modules.keys()
            children = {name for name in children - found if self._is_imported(name)}
            found |= children
            pending += children
        return sorted(found)

    def _is_imported(self, name: str) -> bool:
        return not imports.needs_airflow(name) and not self._context.modules.get(name)


def _is_airflow_for_exceptions(item: Global) -> bool:
    """Return whether a global is the package ``airflow``, and functions read its exceptions."""
    if item.value is not sys.modules.get("airflow", item):
        return False
    functions = (node for node in ast.walk(item.module.source.tree) if isinstance(node, Function))
    reads = (node for each in functions for node in ast.walk(each))
    paths = {".".join(dotted(node)) for node in reads if isinstance(node, ast.Attribute)}
    return bool(paths & imports.STAND_INS)
