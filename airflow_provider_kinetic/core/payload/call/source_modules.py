"""The worker's modules that a job cannot import, and which statements made their objects."""

from __future__ import annotations

import ast
import functools
import importlib.util
import inspect
import linecache
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Set
from pathlib import PurePosixPath
from typing import Any

from airflow_provider_kinetic.core.payload import imports
from airflow_provider_kinetic.core.payload.call import reducers
from airflow_provider_kinetic.core.payload.sources import Sources
from airflow_provider_kinetic.runtime.definitions.rebuilt_module import PACKAGE, module_name
from airflow_provider_kinetic.runtime.definitions.source_file import (
    AIRFLOW_PACKAGES,
    DAG_FILE_PREFIX,
    SourceFile,
)
from airflow_provider_kinetic.runtime.definitions.statements import Function, Statement, dotted

_SITE_PACKAGES = re.compile("/(site|dist)-packages/")


class SourceModule:
    """A module that the job rebuilds: a DAG file, a script, a plugin, or one that needs Airflow."""

    def __init__(self, namespace: dict[str, Any], job_name: str, source: SourceFile) -> None:
        self.worker_name: str = namespace["__name__"]
        self.job_name = job_name
        self.namespace = namespace
        self.source = source
        # Python moves a module to the end of sys.modules once it has run. The main file comes last.
        is_main = self.worker_name == "__main__" or self.worker_name.startswith(DAG_FILE_PREFIX)
        loaded = list(sys.modules)
        is_listed = self.worker_name in loaded and not is_main
        self.order = loaded.index(self.worker_name) if is_listed else len(loaded)

    def sort_key(self) -> tuple[int, str]:
        return self.order, self.job_name

    @functools.cached_property
    def made_by(self) -> dict[int, tuple[Statement, list[str]]]:
        """By an object's id: the statement that must run again to make it, and the way from there.

        A plain function is not among them, as its code and its attributes say all about it.
        """
        found: dict[int, tuple[Statement, list[str]]] = {}
        for name, value in list(self.namespace.items()):
            statement = self._statement_of(name, value)
            if statement is None:
                continue
            if not reducers.is_task(value):
                found[id(value)] = statement, []
            elif not _is_defined_by(value.function, statement):
                found[id(value.function)] = statement, ["function"]
        return found

    def locate(self, value: Any) -> tuple[Statement, list[str]] | None:
        """Like ``made_by``, but also find a method or a class that is defined inside a class."""
        if id(value) in self.made_by:
            return self.made_by[id(value)]
        name, *path = str(getattr(value, "__qualname__", "")).split(".")
        owner = self.namespace.get(name)
        if not (isinstance(owner, type) and id(owner) in self.made_by):
            return None
        statement, _ = self.made_by[id(owner)]
        found: Any = owner
        for step in path:
            found = getattr(found, step, None)
        if found is value:
            return statement, path
        if reducers.is_task(found) and found.function is value:
            return statement, [*path, "function"]
        return None

    def product_of(self, statement: Statement) -> Any:
        return self.namespace.get(min(statement.names))

    def import_of(self, name: str) -> tuple[str, str] | None:
        """Return the module and the name from which a ``from`` import gave a name its value."""
        for statement in (*self.source.bindings(name), *self.source.bindings("*")):
            node = statement.node
            if isinstance(node, ast.ImportFrom):
                module = self.imported_module(statement)
                original = name if node.names[0].name == "*" else node.names[0].name
                if getattr(sys.modules.get(module), original, self) is self.namespace[name]:
                    return module, original
        return None

    def imported_module(self, statement: Statement) -> str:
        """Return the absolute name of the module that an import statement names."""
        node = statement.node
        if not isinstance(node, ast.ImportFrom):
            return str(vars(node)["names"][0].name)
        try:
            relative = "." * node.level + (node.module or "")
            return importlib.util.resolve_name(relative, self.namespace.get("__package__"))
        except ImportError:
            return ""

    def imported_name(self, statement: Statement) -> str:
        """Return the full name of what an import statement binds."""
        [alias] = vars(statement.node)["names"]
        if isinstance(statement.node, ast.ImportFrom):
            return f"{self.imported_module(statement)}.{alias.name}"
        return str(alias.name) if alias.asname else min(statement.names)

    def _statement_of(self, name: str, value: Any) -> Statement | None:
        """Return the statement that made a name's value, if that is certain."""
        bindings = self.source.bindings(name)
        if not bindings or name in self.source.rebound_by_functions:
            return None
        if len(bindings) == 1 and bindings[0].assigned:
            is_made_here = self._is_made_by_library_call(name, value, bindings[0].assigned)
            return bindings[0] if is_made_here and not bindings[0].is_in_loop else None
        if not all(each.is_definition or each.is_import for each in bindings):
            return None
        codes = [c for c in _code_of(value) if c.co_filename == self.source.filename]
        candidates = [each for each in bindings if each.is_definition and not each.is_in_loop]
        if len(bindings) > 1:
            lines = [code.co_firstlineno for code in codes]
            candidates = [each for each in candidates if any(map(each.has_line, lines))]
        if len(candidates) != 1 or not self._may_have_made(candidates[0], value):
            return None
        # The file may have been edited since it was imported.
        is_current = all(c in self.source.functions_at(c.co_firstlineno, c.co_name) for c in codes)
        return candidates[0] if is_current else None

    def _may_have_made(self, statement: Statement, value: Any) -> bool:
        if isinstance(statement.node, ast.ClassDef):
            is_own = getattr(value, "__module__", None) == self.worker_name
            return callable(value) and (is_own or bool(statement.decorators))
        if _is_defined_by(value, statement):
            # A library that registers a function must be given the job's own copy.
            return bool(statement.decorators)
        # A dispatcher's table is pickled, as anyone may have added to it.
        return bool(statement.decorators) and callable(value) and not reducers.is_dispatcher(value)

    def _is_made_by_library_call(self, name: str, value: Any, call: ast.expr) -> bool:
        """Return whether a value is a type from a call such as ``namedtuple`` or ``TypeVar``."""
        is_type = isinstance(value, type) or type(value).__module__ == "typing"
        if not is_type or getattr(value, "__name__", None) != name:
            return False
        if type(value).__name__ == "TypeAliasType":
            return True
        home = sys.modules.get(str(value.__module__))
        is_importable = getattr(home, name, None) is value and vars(home) is not self.namespace
        if is_importable or not isinstance(call, ast.Call) or not dotted(call):
            return False
        return all(each.is_import for each in self.source.bindings(dotted(call)[0]))


class SourceModules:
    """Decides which modules a job imports and which it rebuilds.

    :param parts: The call's function and arguments. If their file has been imported again since
        they were made, as ``dag.test()`` does, the job gets their globals and not the new ones.
    :param is_script: Whether ``__main__`` is a script, and not a DAG file that is run to test it.
    """

    def __init__(self, sources: Sources, parts: Iterable[object], *, is_script: bool) -> None:
        self.sources = sources
        self._is_script = is_script
        functions = (function for part in parts for function in _functions_of(part))
        self._namespaces = {
            each.__globals__.get("__name__"): each.__globals__ for each in functions
        }
        # By their ids, the objects that the job imports, each with its module and its name.
        self.imported: dict[int, tuple[str, str]] = {}
        self._modules: dict[str, SourceModule | None] = {}
        self._users: dict[str, SourceModule | None] = {}
        self._stand_ins: dict[str, SourceModule | None] = {}
        self._files: dict[str, SourceFile] = {}

    def __iter__(self) -> Iterator[SourceModule]:
        """Yield the rebuilt modules that have been asked about so far."""
        return iter([module for module in self._modules.values() if module])

    def get(self, name: str) -> SourceModule | None:
        """Return the module of this name if the job must rebuild it."""
        if name not in self._modules:
            module = sys.modules.get(name)
            self._modules[name] = None
            if module is not None and not self._job_can_import(module):
                namespace = self._namespaces.get(name, vars(module))
                source = self.file(namespace.get("__file__") or f"<{name}>", namespace)
                rebuilt = SourceModule(namespace, self._job_name(module), source)
                self._modules[name] = rebuilt
                self._note_library_objects(rebuilt)
        return self._modules[name]

    def users(self, name: str) -> SourceModule | None:
        """Return a loaded module of the user's own, whether the job rebuilds or imports it."""
        if name not in self._users:
            found = self.get(name)
            if not found and name in sys.modules and self.sources.file_of(name):
                namespace = vars(sys.modules[name])
                source = self.file(namespace.get("__file__") or f"<{name}>", namespace)
                found = SourceModule(namespace, f"{PACKAGE}.{name}", source)
            self._users[name] = found
        return self._users[name]

    def is_imported(self, name: str) -> bool:
        """Return whether a name is that of a loaded module, which the job can import too."""
        return name in sys.modules and not imports.needs_airflow(name) and not self.get(name)

    def imported_among(self, names: Iterable[str]) -> list[SourceModule]:
        """Return those of some modules that are the user's own, and that the job imports."""
        own = [name for name in sorted(names) if self.sources.file_of(name)]
        return [module for name in own if not self.get(name) and (module := self.users(name))]

    def files_that_ran(self, rebuilt: Iterable[SourceModule]) -> list[SourceModule]:
        """Return the main file, some rebuilt ones, and the user's modules that they import."""
        found = list(filter(None, {self.main, *rebuilt}))
        for module in found:
            for each in (each for each in module.source.statements if each.is_import):
                for name in {module.imported_module(each), module.imported_name(each)}:
                    own = self.users(name) if self.sources.file_of(name) else None
                    found += [own] if own and own not in found else []
        return sorted(found, key=SourceModule.sort_key)

    def submodules(self, values: Iterable[object], words: Set[str]) -> list[str]:
        """Return the loaded submodules that code may reach, as ``xml.dom`` is through ``xml``."""
        parents = [each.__name__ for each in values if type(each) is types.ModuleType]
        count = len(parents)
        for parent in parents:
            parents += filter(self.is_imported, (f"{parent}.{word}" for word in words))
        return sorted(set(parents[count:]))

    @functools.cached_property
    def main(self) -> SourceModule | None:
        """The script or the DAG file that makes the call, wherever its function is."""
        loaded = [name for name in list(sys.modules) if name.startswith(DAG_FILE_PREFIX)]
        files = {name: getattr(sys.modules[name], "__file__", None) for name in loaded}
        if self._is_script:
            files = {"__main__": getattr(sys.modules["__main__"], "__file__", None)}
        names = [name for name, file in files.items() if file and self.sources.in_bundle(file)]
        return self.get(names[0]) if len(names) == 1 else None

    def stand_in_for(self, package: types.ModuleType) -> SourceModule | None:
        """Return a module to take a package's place, if one of its submodules is rebuilt."""
        name, sources = package.__name__, self.sources
        if name not in self._stand_ins:
            loaded = [each for each in list(sys.modules) if each.startswith(f"{name}.")]
            self._stand_ins[name] = None
            if any(sources.file_of(each) and sources.route_to_airflow(each) for each in loaded):
                empty = SourceFile(f"<{name}>", "")
                self._stand_ins[name] = SourceModule(vars(package), self._job_name(package), empty)
        return self._stand_ins[name]

    def file(self, filename: str, namespace: dict[str, Any] | None = None) -> SourceFile:
        """Return a file's source, which is empty if it cannot be read."""
        if filename not in self._files:
            linecache.checkcache(filename)
            source = SourceFile(filename, "".join(linecache.getlines(filename, namespace)))
            try:
                _ = source.tree
            except (SyntaxError, ValueError):  # It has been edited, or is a notebook's cell.
                source = SourceFile(filename, "")
            self._files[filename] = source
        return self._files[filename]

    def _note_library_objects(self, module: SourceModule) -> None:
        """Have the job import a library's objects by the names under which the file did.

        A copy of ``loguru.logger`` or ``dataclasses.MISSING`` would not be the library's own. And
        the module that defines a class is often private, and differs between versions.
        """
        for name, value in list(module.namespace.items()):
            if not (origin := module.import_of(name)) or isinstance(value, types.ModuleType):
                continue
            package = origin[0].partition(".")[0]
            home = str(getattr(getattr(value, "__self__", value), "__module__", None))
            if home.partition(".")[0] != package or package in AIRFLOW_PACKAGES:
                continue
            if not self.sources.file_of(origin[0]) and self._job_can_import(sys.modules[origin[0]]):
                self.imported[id(value)] = origin

    def _job_can_import(self, module: types.ModuleType) -> bool:
        name, file = module.__name__, vars(module).get("__file__")
        if name == "__main__":
            return False
        if name.partition(".")[0] in ("airflow_provider_kinetic", "cloudpickle"):
            return True
        if self.sources.file_of(name):
            return not self.sources.route_to_airflow(name)
        # A job can import a built-in or installed module, but not a DAG file or a plugin.
        return (
            file is None
            or file.startswith(sysconfig.get_path("stdlib"))
            or file.endswith(".so")
            or (bool(_SITE_PACKAGES.search(file)) and not name.startswith(DAG_FILE_PREFIX))
        )

    def _job_name(self, module: types.ModuleType) -> str:
        name, file = module.__name__, vars(module).get("__file__")
        if name == "__main__" and (self._is_script or not file):
            return name
        if not name.startswith((DAG_FILE_PREFIX, "__main__")) or not file:
            return f"{PACKAGE}.{name}"
        path = self.sources.in_bundle(file) or PurePosixPath(file).name
        return module_name(path.split("/"))


def inner_function(value: Any) -> Any:
    """Return the function under any decorators that keep track of it."""
    if isinstance(value, property):
        value = value.fget
    try:
        return inspect.unwrap(value)
    except Exception:  # An object's own __getattr__ may do anything.
        return value


def _functions_of(value: Any) -> list[types.FunctionType]:
    """Return a function, or the methods of a class or of an object's class, without decorators."""
    if isinstance(value, functools.partial):
        value = value.func
    if isinstance(value, types.MethodType):
        value = value.__func__
    function = inner_function(value) if callable(value) else value
    if type(function) is types.FunctionType:
        return [function]
    return _methods_of(value if isinstance(value, type) else type(value))


def _methods_of(cls: type) -> list[types.FunctionType]:
    # A copy, as looking at a member of a pydantic model may complete the class.
    members = [each for each in vars(cls).values() if not isinstance(each, type)]
    return [each for each in map(inner_function, members) if type(each) is types.FunctionType]


def _code_of(value: Any) -> list[types.CodeType]:
    """Return the code of a function, or of a class's own methods."""
    functions = _methods_of(value) if isinstance(value, type) else [inner_function(value)]
    return [each.__code__ for each in functions if type(each) is types.FunctionType]


def _is_defined_by(value: object, statement: Statement) -> bool:
    """Return whether a value is the very function that a ``def`` statement has the body of."""
    node = statement.node
    if type(value) is not types.FunctionType or not isinstance(node, Function):
        return False
    return value.__code__.co_name == node.name and statement.has_line(value.__code__.co_firstlineno)
