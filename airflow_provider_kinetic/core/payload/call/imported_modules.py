"""The state of the user's own modules that a job imports, where the worker has changed it."""

from __future__ import annotations

import copy
import sys
import types
from collections.abc import Iterator

from airflow_provider_kinetic.core.payload.call import plain_data
from airflow_provider_kinetic.core.payload.call.effects import Code
from airflow_provider_kinetic.core.payload.call.source_modules import SourceModule, SourceModules
from airflow_provider_kinetic.core.payload.call.steps import ChangeModule


def changes(module: SourceModule, modules: SourceModules) -> Iterator[tuple[ChangeModule, bool]]:
    """Yield what may have changed since a module's import, and whether it certainly has."""
    name, variables = module.worker_name, variables_sent(module, modules)
    assigned, changed = _changed_by_rebuilt_files(sys.modules[name], name, modules)
    for key, value in list(module.namespace.items()):
        is_shared = id(value) in modules.imported
        if is_shared and any(key in each.source.changed_objects() for each in modules):
            changed.add(key)
        is_table = isinstance(value, list | set | dict) and has_identity(value)
        if key in assigned or key in variables or (is_table and (is_shared or key in changed)):
            sent = copy.copy(value) if is_table and is_shared else value
            yield ChangeModule(name, (), key, sent), key in assigned or key in changed
        elif (is_shared or key in changed) and not isinstance(value, types.ModuleType):
            stored, _ = _changed_by_rebuilt_files(value, key, modules)
            for attribute, held in list(getattr(value, "__dict__", {}).items()):
                if attribute in stored or _is_plain_object(value):
                    yield ChangeModule(name, (key,), attribute, held), attribute in stored


def variables_sent(module: SourceModule, modules: SourceModules) -> set[str]:
    """Return a module's tables, and the names that its functions assign, if they can travel.

    What the module computes as it is imported is left to the job, whose machine may matter.
    """
    source = module.source
    names = set(source.rebound_by_functions)
    sets_by_text = bool(source.names_used & {"globals", "setattr"})
    for statement in source.statements:
        initial = plain_data.literal(statement.assigned)
        is_literal = initial is not plain_data.NOT_LITERAL
        if isinstance(initial, list | set | dict) or (is_literal and sets_by_text):
            names |= statement.names
    for code in Code(module, source.statements).with_functions(modules):
        names -= code.declared_global
        names -= {name for statement in code.statements for name in statement.changed_path[:1]}
    names &= module.namespace.keys()
    return {name for name in names if _can_travel(name, module.namespace[name], modules)}


def has_identity(value: object) -> bool:
    """Return whether it matters that an object is the module's own and not a copy."""
    if isinstance(value, list | set | dict):
        return type(value).__module__ in ("builtins", "collections")
    if isinstance(value, type | types.ModuleType):
        return False  # They are pickled by name.
    return callable(value) or type(value) is object or _is_plain_object(value)


def _is_plain_object(value: object) -> bool:
    """Return whether an object's attributes are all its state, and it is no function or class."""
    kind = type(value)
    pickles_itself = any(
        getattr(kind, method) is not getattr(object, method)
        for method in ("__reduce__", "__reduce_ex__", "__getstate__")
    )
    if pickles_itself or hasattr(kind, "__slots__") or hasattr(value, "__qualname__"):
        return False
    return hasattr(value, "__dict__")


def _can_travel(name: str, value: object, modules: SourceModules) -> bool:
    """Return whether a value is plain data, or a table of rebuilt definitions."""
    if not plain_data.is_plain(value):
        homes = (str(getattr(leaf, "__module__", None)) for leaf in plain_data.leaves(value))
        return any(map(modules.get, homes))
    # A private flag or cache often records work, such as connecting, that the job must do again.
    return not name.startswith("_") or (type(value) in (str, int, float) and name[1:2] != "_")


def _changed_by_rebuilt_files(
    owner: object, own_name: str, modules: SourceModules
) -> tuple[set[str], set[str]]:
    """Return the attributes of an object that the rebuilt files assign, and that they change."""
    assigned: set[str] = set()
    changed: set[str] = set()
    for module in modules:
        aliases = {name for name, value in module.namespace.items() if value is owner}
        for alias in {*aliases, own_name.rpartition(".")[2]}:
            assigned |= module.source.stored_attributes(alias)
            changed |= module.source.changed_objects(alias)
    return assigned, changed
