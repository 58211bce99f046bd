"""The state of the user's own modules that a job imports, where the worker has changed it."""

from __future__ import annotations

import ast
import copy
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from airflow_provider_kinetic.core.packaging.pickling import plain_data
from airflow_provider_kinetic.core.packaging.pickling.source_modules import SourceModules
from airflow_provider_kinetic.runtime.contract.secrets import SENSITIVE_NAME, holds_credentials
from airflow_provider_kinetic.runtime.definitions.source_file import SourceFile
from airflow_provider_kinetic.runtime.definitions.statements import names_in


@dataclass(frozen=True)
class Setting:
    """A global of a module, or an attribute of such a global, that is not as imported."""

    module: str
    # The name of the class or object, if it is an attribute of one.
    path: tuple[str, ...]
    name: str
    # Whether a rebuilt file assigns to it. Other settings are sent only if they are harmless.
    is_assigned: bool

    @property
    def value(self) -> object:
        owner: object = sys.modules[self.module]
        for step in self.path:
            owner = getattr(owner, step)
        return vars(owner)[self.name]


def changed_settings(name: str, modules: SourceModules) -> Iterator[Setting]:
    """Yield what has been changed in a module since it was imported, as far as can be told."""
    namespace = vars(sys.modules[name])
    source = modules.file(namespace.get("__file__") or f"<{name}>", namespace)
    assigned = _assigned_by_rebuilt_files(sys.modules[name], name.rpartition(".")[2], modules)
    used_on_import = _used_on_import(source)
    for key, value in list(namespace.items()):
        bindings = source.bindings(key)
        node = bindings[0].node if len(bindings) == 1 else None
        if key in assigned:
            yield Setting(name, (), key, is_assigned=True)
        elif stored := _assigned_attributes(key, value, node, modules):
            yield from (Setting(name, (key,), each, is_assigned=True) for each in sorted(stored))
        elif node and key not in used_on_import:
            initial = plain_data.literal(bindings[0].assigned)
            if _is_changed_setting(key, value, initial) and _is_harmless(value, modules):
                yield Setting(name, (), key, is_assigned=False)


def has_identity(value: object) -> bool:
    """Return whether it matters that an object is the module's own and not a copy."""
    if isinstance(value, type | types.ModuleType):
        return False  # They are pickled by name.
    return callable(value) or contents_of(value) is not None


def contents_of(value: Any) -> Any:
    """Return what ``actions.refill`` takes to make the job's object equal to this one.

    Return None if that cannot be done, as the object has state that only it can pickle.
    """
    kind = type(value)
    if isinstance(value, list | set | dict):
        return copy.copy(value) if kind.__module__ in ("builtins", "collections") else None
    if hasattr(value, "__qualname__"):
        return None  # It is a function, perhaps under a decorator.
    if kind is object:
        return {}
    pickles_itself = any(
        getattr(kind, method) is not getattr(object, method)
        for method in ("__reduce__", "__reduce_ex__", "__getstate__")
    )
    if pickles_itself or not hasattr(value, "__dict__") or hasattr(kind, "__slots__"):
        return None
    return dict(vars(value))


def _is_changed_setting(name: str, value: object, initial: object) -> bool:
    if initial is plain_data.NOT_LITERAL or plain_data.is_still(value, initial):
        return False
    if name.startswith("__") or SENSITIVE_NAME.search(name):
        return False
    # A private flag or cache often records work, such as connecting, that the job must do again.
    if name.startswith("_") and plain_data.is_plain(value):
        return type(value) is type(initial) and type(value) in (str, int, float)
    return True


def _is_harmless(value: object, modules: SourceModules) -> bool:
    """Return whether a value is a table of rebuilt definitions, or plain with no credentials."""
    leaves = list(plain_data.leaves(value))
    if all(map(plain_data.is_scalar, leaves)):
        texts = (leaf.encode(errors="replace") for leaf in leaves if isinstance(leaf, str))
        return not any(map(holds_credentials, texts))
    return any(modules.get(str(getattr(leaf, "__module__", None))) for leaf in leaves)


def _used_on_import(source: SourceFile) -> set[str]:
    """Return the names that a module's own top-level code may change, even through a function."""
    used: set[str] = set()
    for statement in source.statements:
        if statement.call and isinstance(statement.call.func, ast.Name):
            for binding in source.bindings(statement.call.func.id):
                used |= names_in(binding.node)
        used |= statement.changed_names
    return used


def _assigned_attributes(
    name: str, value: object, node: ast.AST | None, modules: SourceModules
) -> set[str]:
    """Return what the rebuilt files assign to in a class or an object that a module makes."""
    is_class = isinstance(node, ast.ClassDef) and isinstance(value, type)
    is_object = isinstance(node, ast.Assign | ast.AnnAssign) and not isinstance(
        value, types.ModuleType
    )
    if not (is_class or is_object):
        return set()
    assigned = _assigned_by_rebuilt_files(value, name, modules)
    # Looking into a lazy object may run its code, so only one that is assigned to is looked into.
    return assigned and assigned & getattr(value, "__dict__", {}).keys()


def _assigned_by_rebuilt_files(owner: object, own_name: str, modules: SourceModules) -> set[str]:
    """Return the attributes of a module, a class or an object that the rebuilt files assign to."""
    found: set[str] = set()
    for module in modules:
        aliases = {name for name, value in module.namespace.items() if value is owner}
        for alias in {*aliases, own_name}:
            found |= module.source.stored_attributes(alias)
    return found
