"""What running a statement again would not give the job, and the worker must send."""

from __future__ import annotations

import abc
import ast
import dataclasses
import enum
import types
from collections.abc import Iterator
from typing import Any

from airflow_provider_kinetic.core.payload.call import plain_data
from airflow_provider_kinetic.core.payload.call.source_modules import inner_function
from airflow_provider_kinetic.runtime.definitions.rewriting import Position, position_of
from airflow_provider_kinetic.runtime.definitions.statements import Definition, Function

_MISSING = object()


@dataclasses.dataclass
class Changes:
    """How a class or a decorated function may differ from what its statement makes."""

    # The attributes that lead from the statement's product to a class inside it.
    path: list[str]
    # Attributes that code has certainly set.
    certainly_set: dict[str, object] = dataclasses.field(default_factory=dict)
    # Attributes that the statement may make by itself. They are sent if they can be pickled.
    maybe_set: dict[str, object] = dataclasses.field(default_factory=dict)
    deleted: list[str] = dataclasses.field(default_factory=list)


def computed_values(node: ast.stmt, product: Any) -> Iterator[tuple[Position, object]]:
    """Yield the worker's value of each default argument and class attribute that is no literal."""
    if isinstance(node, Function):
        yield from _defaults(node, inner_function(product))
    elif isinstance(node, ast.ClassDef) and isinstance(product, type):
        assignments = assignments_in(node)
        for member in node.body:
            if isinstance(member, Definition):
                yield from computed_values(member, vars(product).get(member.name))
        for name, expression in assignments.items():
            is_computed = plain_data.literal(expression) is plain_data.NOT_LITERAL
            if is_computed and _holds_what_was_assigned(product, name, expression):
                yield position_of(expression), vars(product)[name]


def changes(node: ast.stmt, product: Any, stored: set[str], path: list[str]) -> Iterator[Changes]:
    """Yield what may have been changed in a statement's product since the statement ran.

    :param stored: The attributes that the file assigns to under the product's name.
    """
    if not isinstance(product, type):
        attributes = getattr(product, "__dict__", {}).items()
        found = Changes(path)
        for name, value in attributes:
            if not name.startswith("_") and (name in stored or plain_data.is_scalar(value)):
                found.maybe_set[name] = value
        yield found
        return
    body = node.body if isinstance(node, ast.ClassDef) else []
    assigned = assignments_in(node) if isinstance(node, ast.ClassDef) else {}
    defined = {member.name: member for member in body if isinstance(member, Definition)}
    found = Changes(path, deleted=[name for name in assigned if name not in vars(product)])
    for name, value in vars(product).items():
        is_member = isinstance(product, enum.EnumMeta) and name in product.__members__
        if name in defined and _comes_from(defined[name], value):
            if isinstance(value, type):
                yield from changes(defined[name], value, stored, [*path, name])
        elif is_member or plain_data.is_still(value, plain_data.literal(assigned.get(name))):
            continue
        elif name in stored:
            found.certainly_set[name] = value
        elif _may_be_set_by_user(product, name, value, is_assigned=name in assigned):
            found.maybe_set[name] = value
    yield found


def assignments_in(node: ast.ClassDef) -> dict[str, ast.expr]:
    """Return the right-hand side for each name that a class body assigns exactly once."""
    found: dict[str, list[ast.expr]] = {}
    for member in node.body:
        if isinstance(member, ast.Assign | ast.AnnAssign | ast.AugAssign) and member.value:
            for target in member.targets if isinstance(member, ast.Assign) else [member.target]:
                if isinstance(target, ast.Name):
                    found.setdefault(_mangled(target.id, node.name), []).append(member.value)
    return {name: values[0] for name, values in found.items() if len(values) == 1}


def _defaults(node: Function, function: Any) -> Iterator[tuple[Position, object]]:
    if type(function) is not types.FunctionType:
        return
    first_line = min(each.lineno for each in (node, *node.decorator_list))
    if (function.__code__.co_name, function.__code__.co_firstlineno) != (node.name, first_line):
        return
    arguments, by_keyword = node.args, function.__kwdefaults__ or {}
    pairs = list(zip(arguments.defaults, function.__defaults__ or (), strict=False))
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        if default and argument.arg in by_keyword:
            pairs.append((default, by_keyword[argument.arg]))
    for expression, value in pairs:
        if plain_data.literal(expression) is plain_data.NOT_LITERAL:
            yield position_of(expression), value


def _comes_from(node: Definition, value: Any) -> bool:
    """Return False if a member of a class is certainly not the one that its body defined."""
    function = inner_function(value)
    if type(function) is not types.FunctionType or isinstance(node, ast.ClassDef):
        return True
    return bool(node.decorator_list) or function.__code__.co_firstlineno == node.lineno


def _holds_what_was_assigned(cls: type, name: str, expression: ast.expr) -> bool:
    """Return whether a class attribute is its expression's value, and not made from that."""
    value = vars(cls).get(name, _MISSING)
    if value is _MISSING or name.startswith("__") or _is_descriptor(value):
        return False
    # A dataclass puts the default of `field(default=...)` in the field's place.
    if field := vars(cls).get("__dataclass_fields__", {}).get(name):
        is_usual = field.init and field.repr and field.compare and field.hash is None
        return is_usual and not field.metadata and "kw_only" not in ast.unparse(expression)
    return True


def _may_be_set_by_user(cls: type, name: str, value: object, *, is_assigned: bool) -> bool:
    """Return False for an attribute that is more likely a metaclass's or a decorator's own."""
    if name.startswith("__") or (name.startswith("_") and not is_assigned):
        return False
    if _is_descriptor(value):
        return not is_assigned and type(cls) is type and type(value) is types.FunctionType
    return is_assigned or type(cls) in (type, abc.ABCMeta) or plain_data.is_plain(value)


def _is_descriptor(value: object) -> bool:
    return hasattr(type(value), "__get__") or hasattr(type(value), "__set_name__")


def _mangled(name: str, class_name: str) -> str:
    is_private = name.startswith("__") and not name.endswith("__")
    return f"_{class_name.lstrip('_')}{name}" if is_private else name
