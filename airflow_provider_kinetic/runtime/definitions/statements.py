"""The statements that run when a file is imported, and the names that each binds."""

from __future__ import annotations

import ast
import copy
import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
_Scope = Definition | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

# How libraries name the calls that tell them about a class or a function.
_REGISTERS = re.compile(r"(?i)regist|def_?[jv][jv]p|def_vmap|safe_globals")
_CHANGES_CONTAINER = ("add", "append", "extend", "insert", "setdefault", "update")


@dataclass(frozen=True, eq=False)
class Statement:
    """A statement outside any function or class. An import of several names is several."""

    # Its place among the file's statements, which is the same on every Python.
    index: int
    node: ast.stmt
    # Whether it is under an ``if``, a ``try``, a ``match`` or a loop. A ``with`` does not count.
    is_conditional: bool
    is_in_loop: bool

    @functools.cached_property
    def names(self) -> set[str]:
        """The names that it binds or deletes, apart from those of the statements in its body."""
        node = self.node
        if isinstance(node, Definition):
            return {node.name}
        if isinstance(node, ast.Import | ast.ImportFrom):
            return {node.names[0].asname or node.names[0].name.partition(".")[0]}
        if isinstance(node, ast.AnnAssign) and node.value is None:
            return set()
        names = (part for part in _own_nodes(node) if isinstance(part, ast.Name))
        return {name.id for name in names if not isinstance(name.ctx, ast.Load)}

    @property
    def is_definition(self) -> bool:
        return isinstance(self.node, Definition)

    @property
    def is_import(self) -> bool:
        return isinstance(self.node, ast.Import | ast.ImportFrom)

    @property
    def assigned(self) -> ast.expr | None:
        """The right-hand side, if it is an assignment."""
        node = self.node
        # ast.TypeAlias is new in Python 3.12.
        if isinstance(node, ast.Assign | ast.AnnAssign) or type(node).__name__ == "TypeAlias":
            return vars(node)["value"]  # type: ignore[no-any-return]
        return None

    @property
    def decorators(self) -> list[ast.expr]:
        return self.node.decorator_list if isinstance(self.node, Definition) else []

    @property
    def call(self) -> ast.Call | None:
        """The call, if it consists of one."""
        is_call = isinstance(self.node, ast.Expr) and isinstance(self.node.value, ast.Call)
        return vars(self.node)["value"] if is_call else None

    @property
    def registrars(self) -> list[str]:
        """The first name of each call or decorator with which it registers something.

        That is ``keras`` for ``@keras.saving.register_keras_serializable()``.
        """
        paths = map(dotted, [self.call] if self.call else self.decorators)
        return [p[0] for p in paths if p and p[0] != "atexit" and _REGISTERS.search(".".join(p))]

    @property
    def changed_names(self) -> set[str]:
        """The names whose objects it changes, as ``TABLE["a"] = 1`` and ``TABLE.update()`` do."""
        if self.call:
            path = dotted(self.call)
            return {path[0]} if len(path) > 1 and path[-1] in _CHANGES_CONTAINER else set()
        if not isinstance(self.node, ast.Assign | ast.AugAssign):
            return set()
        parts = (p for p in _own_nodes(self.node) if isinstance(p, ast.Attribute | ast.Subscript))
        return {name for p in parts if isinstance(p.ctx, ast.Store) for name in dotted(p)[:1]}

    def has_line(self, line: int) -> bool:
        first = self.decorators[0].lineno if self.decorators else self.node.lineno
        return first <= line <= (self.node.end_lineno or first)


def of_module(tree: ast.Module) -> list[Statement]:
    """Return a file's statements in order, with those under ``if``, ``with`` and such."""
    found = _flatten(tree.body, is_conditional=False, is_in_loop=False)
    return [Statement(index, *fields) for index, fields in enumerate(found)]


def dotted(node: ast.expr) -> list[str]:
    """Return ``["a", "b", "c"]`` for ``a.b(1).c[0]``, or nothing if it starts with no name."""
    if isinstance(node, ast.Call):
        return dotted(node.func)
    if isinstance(node, ast.Subscript):
        return dotted(node.value)
    if isinstance(node, ast.Attribute):
        start = dotted(node.value)
        return [*start, node.attr] if start else []
    return [node.id] if isinstance(node, ast.Name) else []


def names_in(node: ast.AST) -> set[str]:
    """Return every plain name that occurs anywhere in a piece of code."""
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _flatten(
    body: Iterable[ast.stmt], is_conditional: bool, is_in_loop: bool
) -> Iterator[tuple[ast.stmt, bool, bool]]:
    for node in body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                single = copy.copy(node)
                single.names = [alias]
                yield single, is_conditional, is_in_loop
            continue
        yield node, is_conditional, is_in_loop
        if not isinstance(node, Definition):
            yield from _flatten(
                _inner_statements(node),
                is_conditional or not isinstance(node, ast.With),
                is_in_loop or isinstance(node, ast.For | ast.While),
            )


def _inner_statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        elif isinstance(child, ast.ExceptHandler | ast.match_case):
            yield from child.body


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the parts of a statement that are neither other statements nor in another scope."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt | _Scope):
            yield child
            yield from _own_nodes(child)
