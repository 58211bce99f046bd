"""A module that is built from parts of its file, because importing all of it needs Airflow."""

from __future__ import annotations

import ast
import builtins
import functools
import importlib.util
import io
import linecache
import sys
import threading
import types
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from typing import Any

from airflow_provider_kinetic.runtime.definitions import on_demand, rewriting
from airflow_provider_kinetic.runtime.definitions.in_place import InPlaceFunction
from airflow_provider_kinetic.runtime.definitions.source_file import AIRFLOW_PACKAGES, SourceFile
from airflow_provider_kinetic.runtime.definitions.statements import Statement

# The package of every rebuilt module but a script's. Saved models hold this name.
PACKAGE = "airflow_provider_kinetic.dag_files"

# This process's rebuilt modules, by name.
REBUILT: dict[str, RebuiltModule] = {}
_DEFINING = threading.RLock()


def module_name(path: Sequence[str]) -> str:
    """Return the name by which jobs know a file, given the parts of its path in the bundle."""
    parts = [part.removesuffix(".py").replace(".", "_") for part in path if part != "__init__.py"]
    return ".".join([PACKAGE, *parts])


class RebuiltModule:
    """A real module, and the source from which its names are defined.

    The worker plans the names that the call is known to need, and the call's pickle runs that
    plan. Any other name is defined when it is first asked for, as by a model that is being loaded.

    :param attributes: The module's ``__file__``, ``__package__`` and ``__doc__``.
    """

    def __init__(self, name: str, source: SourceFile, attributes: Mapping[str, Any]) -> None:
        self.source = source
        self.module = types.ModuleType(name)
        self.namespace = vars(self.module)
        self.namespace.update(attributes, __getattr__=self._get_missing)
        # What each statement that has run made, by the statement's index.
        self.products: dict[int, object] = {}
        self._planned: set[str] = set()
        self._on_demand_values: Mapping[str, object] = {}
        self._withheld: set[str] = set()
        # Tracebacks name the worker's file, and inspect.getsource() looks for the module's.
        lines = io.StringIO(source.text).readlines()
        for filename in (source.filename, attributes.get("__file__")):
            if filename and lines:
                linecache.cache[filename] = (0, None, lines, filename)
        REBUILT[name] = self
        sys.modules[name] = self.module

    def prepare(
        self,
        planned: Iterable[str],
        on_demand_values: Mapping[str, object],
        withheld: Iterable[str],
    ) -> None:
        """Take in what the worker knows about the names that may be asked for later.

        :param planned: The names that the plan binds.
        :param on_demand_values: The worker's values of other names.
        :param withheld: The names whose statements must not run here.
        """
        self._planned = set(planned)
        self._on_demand_values = on_demand_values
        self._withheld = set(withheld)

    def bind(self, name: str, value: object) -> None:
        self.namespace[name] = value

    def run(
        self, index: int, values: Mapping[rewriting.Position, object], imports: Iterable[str] = ()
    ) -> None:
        """Run one statement, with the worker's values in place of some of its expressions.

        :param imports: Submodules that it may reach. The job's version of a library may lack one.
        """
        for submodule in imports:
            with suppress(ImportError):
                importlib.import_module(submodule)
        statement = self.source.statements[index]
        temporary = {rewriting.placeholder(position): value for position, value in values.items()}
        temporary[rewriting.TASK_DECORATOR] = InPlaceFunction
        self.namespace.update(temporary)
        try:
            exec(self.source.compile(statement, values), self.namespace)
        finally:
            for name in temporary:
                self.namespace.pop(name, None)
        self.products[index] = self.namespace.get(min(statement.names, default=""))

    def repeat(
        self, statement: Statement, values: Mapping[str, object], local: Mapping[str, object]
    ) -> None:
        """Run a statement for its effect, with the worker's values of globals and of locals."""
        self.products[statement.index] = None  # Or defining what it registers would run it too.
        before, problems = dict(self.namespace), []
        self.namespace.update(values)
        try:
            problems = self.define(self.source.names_read(statement) - local.keys(), quiet=True)
            exec(self.source.compile(statement), {**self.namespace, **local})
        except NameError as error:
            raise NameError("; ".join(problems) or error) from None
        finally:
            self.namespace.update(before)

    def product(self, index: int, path: Iterable[str]) -> object:
        """Return what a statement made, or an attribute of that."""
        return functools.reduce(getattr, path, self.products[index])

    def define(
        self, names: Iterable[str] = (), indices: Iterable[int] = (), *, quiet: bool = False
    ) -> list[str]:
        """Define names and run statements that are not in the plan, with all that they use.

        The job may never use them, so a failure is only logged. Return the messages.
        """
        chosen = [self.source.statements[index] for index in indices]
        needs = on_demand.needs_of(self.source, names, chosen, self._is_known)
        sent = needs.names & self._on_demand_values.keys() - self.namespace.keys()
        self.namespace.update({name: self._on_demand_values[name] for name in sent})
        self._bind_from_star_imports(needs.names)
        problems = [
            f"{name} is not defined in this job, as only the worker has its value"
            for name in sorted(needs.names & self._withheld - self.namespace.keys())
        ]
        for statement in needs.statements:
            if statement.index not in self.products and (problem := self._try(statement)):
                problems.append(problem)
        for problem in () if quiet else problems:
            print(f"{self.source.filename}: {problem}", file=sys.stderr)
        return problems

    def _is_known(self, name: str) -> bool:
        """Return whether a name needs no statement to be run."""
        tables = (self.namespace, self._planned, self._on_demand_values, self._withheld)
        return any(name in table for table in tables)

    def _try(self, statement: Statement) -> str | None:
        self.products[statement.index] = None  # Once only, even if it asks for its own name.
        node = statement.node
        try:
            if isinstance(node, ast.ImportFrom) and (origin := self._rebuilt_origin(node)):
                [alias] = node.names
                self.bind(alias.asname or alias.name, getattr(origin, alias.name))
            else:
                self.run(statement.index, {})
        except Exception as error:
            if statement.is_import and statement.is_conditional:
                return None
            return f"line {node.lineno} cannot run in this job ({error!r})"
        return None

    def _bind_from_star_imports(self, names: Iterable[str]) -> None:
        """Bind these names only, as the whole import would overwrite the file's own."""
        stars = [each.node for each in self.source.bindings("*")]
        for name in names:
            if self._is_known(name) or self.source.bindings(name) or hasattr(builtins, name):
                continue
            for node in stars:
                assert isinstance(node, ast.ImportFrom)
                with suppress(ImportError, AttributeError):
                    origin = self._rebuilt_origin(node) or sys.modules[self._origin_name(node)]
                    self.bind(name, getattr(origin, name))

    def _origin_name(self, node: ast.ImportFrom) -> str:
        relative = "." * node.level + (node.module or "")
        return importlib.util.resolve_name(relative, self.namespace.get("__package__"))

    def _rebuilt_origin(self, node: ast.ImportFrom) -> types.ModuleType | None:
        """Import the module of a ``from`` import. If that needs Airflow, return it rebuilt."""
        origin = self._origin_name(node)
        if f"{PACKAGE}.{origin}" not in REBUILT:
            try:
                importlib.import_module(origin)
                return None
            except ImportError as error:
                if (error.name or "").partition(".")[0] not in AIRFLOW_PACKAGES:
                    raise
        return importlib.import_module(f"{PACKAGE}.{origin}")

    def _leave_bytecode(self) -> None:
        """Compile the file as an import would. By that, the cache knows that all of it counts."""
        if file := self.namespace.get("__file__"):
            with suppress(OSError, SyntaxError):
                SourceFileLoader("", file).get_code("")

    def _get_missing(self, name: str) -> object:
        # Tools probe every module for names such as __path__ and __wrapped__.
        problems = []
        if not name.startswith("__"):
            with _DEFINING:
                self._leave_bytecode()
                problems = self.define([name])
        if name in self.namespace:
            return self.namespace[name]
        reason = f": {'; '.join(problems)}" if problems else ""
        raise AttributeError(f"module {self.module.__name__!r} has no attribute {name!r}{reason}")
