"""The statements that run when a file is imported, and the names that each binds."""

from __future__ import annotations

import ast
import copy
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
_Scope = Definition | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


@dataclass(frozen=True, eq=False)
class Statement:
    """A statement outside any function or class. An import of several names is several."""

    # Its place among the file's statements, which is the same on every Python.
    index: int
    node: ast.stmt
    # The statements that it is under, such as an ``if``, from the outermost in.
    blocks: tuple[ast.stmt, ...] = ()

    @property
    def is_conditional(self) -> bool:
        """Whether it is under an ``if``, a ``try``, a ``match`` or a loop."""
        return not all(isinstance(block, ast.With) for block in self.blocks)

    @property
    def is_in_loop(self) -> bool:
        return any(isinstance(block, ast.For | ast.While) for block in self.blocks)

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
        """The call, if it consists of one whose result is dropped or assigned to ``_``."""
        is_dropped = isinstance(self.node, ast.Expr) or (self.assigned and self.names == {"_"})
        value = vars(self.node)["value"] if is_dropped else None
        return value if isinstance(value, ast.Call) else None

    @property
    def target(self) -> ast.expr | None:
        """What it calls, or the attribute or item that it assigns to."""
        if self.call:
            return self.call.func
        if not isinstance(self.node, ast.Assign | ast.AugAssign):
            return None
        first = self.node.targets[0] if isinstance(self.node, ast.Assign) else self.node.target
        return first if isinstance(first, ast.Attribute | ast.Subscript) else None

    @functools.cached_property
    def parts(self) -> list[ast.AST]:
        """The nodes that run when it does: all but function bodies and the statements under it."""
        parts: list[ast.AST] = [self.node]
        for part in parts:
            is_class = isinstance(part, ast.ClassDef)
            parts += (
                c for c in ast.iter_child_nodes(part) if is_class or not isinstance(c, ast.stmt)
            )
        return parts

    @property
    def changed_path(self) -> list[str]:
        """The object that it may change: ``a.b`` for ``a.b.c = 1``, ``a.b[0] = 1``, ``a.b.c()``."""
        path = dotted(self.target) if self.target else []
        return path if isinstance(self.target, ast.Subscript) else path[:-1]

    def has_line(self, line: int) -> bool:
        first = self.decorators[0].lineno if self.decorators else self.node.lineno
        return first <= line <= (self.node.end_lineno or first)


def of_body(body: Iterable[ast.stmt]) -> list[Statement]:
    """Return a file's or a function's statements in order, with those under ``if`` and such."""
    return [Statement(index, *fields) for index, fields in enumerate(_flatten(body, ()))]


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
    body: Iterable[ast.stmt], blocks: tuple[ast.stmt, ...]
) -> Iterator[tuple[ast.stmt, tuple[ast.stmt, ...]]]:
    for node in body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                single = copy.copy(node)
                single.names = [alias]
                yield single, blocks
            continue
        yield node, blocks
        if not isinstance(node, Definition):
            yield from _flatten(_inner_statements(node), (*blocks, node))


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
