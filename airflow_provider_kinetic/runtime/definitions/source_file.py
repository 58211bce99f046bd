"""A Python file's source, as the worker analyses it and a job runs parts of it."""

from __future__ import annotations

import ast
import functools
import itertools
import warnings
from collections import defaultdict
from collections.abc import Collection
from types import CodeType

from airflow_provider_kinetic.runtime.definitions import code_objects, rewriting, statements
from airflow_provider_kinetic.runtime.definitions.statements import Statement

AIRFLOW_PACKAGES = ("airflow", "airflow_provider_kinetic")
# Airflow brings these to the worker, and a job may lack them.
WORKER_PACKAGES = (*AIRFLOW_PACKAGES, "pendulum")
# Airflow imports a DAG file under this prefix and a hash of the file's path.
DAG_FILE_PREFIX = "unusual_prefix_"


class SourceFile:
    """The text of a Python file. It is parsed when first needed."""

    def __init__(self, filename: str, text: str) -> None:
        self.filename = filename
        self.text = text
        self._compiled: dict[tuple[ast.stmt, frozenset[rewriting.Position]], CodeType] = {}

    def __reduce__(self) -> tuple[type[SourceFile], tuple[str, str]]:
        return SourceFile, (self.filename, self.text)

    @functools.cached_property
    def tree(self) -> ast.Module:
        # Python has warned about the file once already, when it imported it.
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(self.text, self.filename)

    @functools.cached_property
    def statements(self) -> list[Statement]:
        return statements.of_body(self.tree.body)

    def bindings(self, name: str) -> list[Statement]:
        """Return the statements that bind or delete a name, in order. Star imports bind ``*``."""
        return self._bindings.get(name, [])

    def stored_attributes(self, owner: str) -> set[str]:
        """Return each ``x`` of ``owner.x = ...`` or ``module.owner.x = ...``, in any scope."""
        return self._stored.get(owner, set())

    def changed_objects(self, owner: str = "") -> set[str]:
        """Return each ``x`` of ``owner.x[0] = ...``, ``owner.x.update()`` and such, in any scope.

        :param owner: Empty for an ``x`` that is a plain name.
        """
        return self._changed.get(owner, set())

    @functools.cached_property
    def rebound_by_functions(self) -> set[str]:
        """The names in ``global`` statements."""
        declarations = (node for node in ast.walk(self.tree) if isinstance(node, ast.Global))
        return {name for node in declarations for name in node.names}

    @functools.cached_property
    def names_used(self) -> set[str]:
        """Every plain name that occurs in the file, apart from its imports."""
        return statements.names_in(self.tree)

    def imported_as(self, *packages: str) -> set[str]:
        """Return the names that are bound by importing from one of these top-level packages."""
        names = set()
        for statement in self.statements:
            node = statement.node
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                module = getattr(node, "module", None) or node.names[0].name
                if module.partition(".")[0] in packages:
                    names |= statement.names
        return names

    def is_task(self, statement: Statement) -> bool:
        """Return whether a statement has a decorator of Airflow's or of this package's."""
        return any(self._editor.is_task_decorator(each) for each in statement.decorators)

    def compile(
        self, statement: Statement, replaced: Collection[rewriting.Position] = ()
    ) -> CodeType:
        """Compile one statement as a job runs it.

        :param replaced: The expressions for which the worker sends values.
        """
        key = (statement.node, frozenset(replaced))
        if key not in self._compiled:
            futures = [node for node in self.tree.body if _is_future_import(node)]
            body = [*futures, self._editor.rewrite(statement.node, replaced)]
            self._compiled[key] = self._compile(ast.Module(body, type_ignores=[]))
        return self._compiled[key]

    def as_run(self, statement: Statement) -> ast.AST:
        """Return a statement as a job runs it, which is without a task's options."""
        return self._editor.rewrite(statement.node, ())

    def names_read(self, statement: Statement) -> set[str]:
        """Return the globals that a statement reads, also in the bodies of its functions."""
        return code_objects.global_names(code_objects.nested(self.compile(statement)))

    def functions_at(self, line: int, name: str) -> list[CodeType]:
        """Return the code of the functions with this name that start on a line, in order."""
        return self._functions.get((line, name), [])

    def body_of(self, function: CodeType) -> list[Statement]:
        """Return the statements of one of the file's functions."""
        return self._bodies.get((function.co_firstlineno, function.co_name), [])

    @functools.cached_property
    def _bodies(self) -> dict[tuple[int, str], list[Statement]]:
        found = (node for node in ast.walk(self.tree) if isinstance(node, statements.Function))
        starts = (((*each.decorator_list, each)[0].lineno, each) for each in found)
        return {(line, each.name): statements.of_body(each.body) for line, each in starts}

    @functools.cached_property
    def _functions(self) -> dict[tuple[int, str], list[CodeType]]:
        functions = defaultdict(list)
        for code in code_objects.nested(self._compile(self.tree)):
            functions[code.co_firstlineno, code.co_name].append(code)
        return functions

    @functools.cached_property
    def _bindings(self) -> dict[str, list[Statement]]:
        bindings = defaultdict(list)
        for statement in self.statements:
            for name in statement.names:
                bindings[name].append(statement)
        return bindings

    @functools.cached_property
    def _changed(self) -> dict[str, set[str]]:
        changed = defaultdict(set)
        for node in ast.walk(self.tree):
            path = Statement(0, node).changed_path if isinstance(node, ast.stmt) else []
            for owner, name in itertools.pairwise(["", *path]):
                changed[owner].add(name)
        return changed

    @functools.cached_property
    def _stored(self) -> dict[str, set[str]]:
        stored = defaultdict(set)
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                for owner in statements.dotted(node.value)[-1:]:
                    stored[owner].add(node.attr)
        return stored

    @functools.cached_property
    def _editor(self) -> rewriting.Editor:
        airflow_names = self.imported_as(*AIRFLOW_PACKAGES)
        return rewriting.Editor(airflow_names, self.imported_as(*WORKER_PACKAGES))

    def _compile(self, tree: ast.Module) -> CodeType:
        with warnings.catch_warnings(action="ignore"):
            return compile(tree, self.filename, "exec", dont_inherit=True)


def _is_future_import(node: ast.stmt) -> bool:
    return isinstance(node, ast.ImportFrom) and node.module == "__future__"
