"""The edits that let a statement of a DAG file run in a job, which has no Airflow."""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Set
from dataclasses import dataclass

from airflow_provider_kinetic.runtime.definitions.statements import Function, dotted, names_in

# Where an expression starts: its line and its column.
Position = tuple[int, int]

# The global that stands for a task's decorator. It is no identifier, so no name of the user's.
TASK_DECORATOR = "<task decorator>"


def position_of(node: ast.expr) -> Position:
    return node.lineno, node.col_offset


def placeholder(position: Position) -> str:
    """Return the global that holds the worker's value for the expression at a position."""
    return f"<value at {position}>"


@dataclass(frozen=True)
class Editor:
    """Rewrites the parts of a statement that run when it is defined. Function bodies stay."""

    # The file's names for what it imports from Airflow or from this package.
    airflow_names: Set[str]
    # Those, and the other names that an annotation must not make a job import.
    worker_only_names: Set[str]

    def is_task_decorator(self, decorator: ast.expr) -> bool:
        return any(name in self.airflow_names for name in dotted(decorator)[:1])

    def rewrite(self, node: ast.stmt, replaced: Collection[Position]) -> ast.stmt:
        """Return an edited copy, in which the ``replaced`` expressions are placeholders."""
        if isinstance(node, ast.AnnAssign) and node.value:
            return ast.copy_location(ast.Assign([node.target], node.value), node)
        node = copy.deepcopy(node)
        self._edit(node, replaced)
        return node

    def _edit(self, node: ast.stmt, replaced: Collection[Position]) -> None:
        if isinstance(node, ast.ClassDef):
            for member in node.body:
                self._edit(member, replaced)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            node.value = _value(node.value, replaced)
        elif isinstance(node, Function):
            self._edit_function(node, replaced)

    def _edit_function(self, node: Function, replaced: Collection[Position]) -> None:
        node.decorator_list = [
            _name(TASK_DECORATOR, each) if self.is_task_decorator(each) else each
            for each in node.decorator_list
        ]
        arguments = node.args
        arguments.defaults = [_value(each, replaced) for each in arguments.defaults]
        arguments.kw_defaults = [each and _value(each, replaced) for each in arguments.kw_defaults]
        for argument in ast.iter_child_nodes(arguments):
            if isinstance(argument, ast.arg):
                argument.annotation = self._annotation(argument.annotation)
        node.returns = self._annotation(node.returns)

    def _annotation(self, node: ast.expr | None) -> ast.expr | None:
        if node and names_in(node) & self.worker_only_names:
            # typing.get_type_hints() could not resolve it even as a string.
            return None
        return node


def _value(node: ast.expr, replaced: Collection[Position]) -> ast.expr:
    position = position_of(node)
    return _name(placeholder(position), node) if position in replaced else node


def _name(name: str, location: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Name(name, ast.Load()), location)
