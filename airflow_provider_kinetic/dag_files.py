"""The package in which jobs know DAG files, and other files that they cannot import.

``dags/team/train.py`` is ``airflow_provider_kinetic.dag_files.team.train``, wherever the bundle is.
A saved model names its classes that way, so the name works in any process that has the file: in a
later job, in an ordinary Airflow task, or on a laptop with the bundle on ``sys.path``.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
import zipfile
from collections.abc import Iterator
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from airflow_provider_kinetic.runtime.definitions import call_file
from airflow_provider_kinetic.runtime.definitions.rebuilt_module import (
    PACKAGE,
    REBUILT,
    RebuiltModule,
    module_name,
)
from airflow_provider_kinetic.runtime.definitions.source_file import SourceFile

__path__: list[str] = []


class _Finder(MetaPathFinder, Loader):
    """Imports any name in this package as a module that forwards to the file's real one."""

    def find_spec(self, fullname: str, *_: object) -> ModuleSpec | None:
        if fullname.startswith(f"{PACKAGE}."):
            return ModuleSpec(fullname, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_read, module.__name__)


def _read(module: str, name: str) -> object:
    if name.startswith("__"):
        raise AttributeError(name)
    call_file.rebuild_modules()
    if found := _loaded(module) or _rebuild(module):
        return getattr(found, name)
    if any(other.startswith(f"{module}.") for other in REBUILT) or any(_paths(module)):
        return importlib.import_module(f"{module}.{name}")  # It is a folder.
    file = module.removeprefix(f"{PACKAGE}.").replace(".", "/")
    raise ImportError(
        f"{name} was defined in {file}.py of a DAG bundle, and no folder on sys.path has that "
        f"file; if it has moved, leave a file there that imports {name} from the new place"
    )


def _loaded(module: str) -> ModuleType | None:
    """Return the file's module if this process has it, as an Airflow task has its DAG file."""
    if module in REBUILT:
        return REBUILT[module].module
    files = {str(path) for path in _files(module)}
    for name, each in list(sys.modules.items()):
        is_file = type(each) is ModuleType and vars(each).get("__file__") in files
        if is_file and not name.startswith(PACKAGE):
            return each
    return None


def _rebuild(module: str) -> ModuleType | None:
    """Return a new module that defines the file's names on demand, if the file can be found."""
    if (path := next(_files(module), None)) is None:
        return None
    source = SourceFile(str(path), importlib.util.decode_source(path.read_bytes()))
    package = module.removeprefix(f"{PACKAGE}.")
    if path.name != "__init__.py":
        package = package.rpartition(".")[0]
    attributes = {"__file__": str(path), "__package__": package, "__path__": []}
    return RebuiltModule(module, source, attributes).module


def _files(module: str) -> Iterator[Path | zipfile.Path]:
    for path in _paths(module):
        file = path / "__init__.py" if path.is_dir() else path
        if file.name.endswith(".py") and file.is_file():
            yield file


def _paths(module: str) -> list[Path | zipfile.Path]:
    """Return the files and folders on ``sys.path`` that have this name in this package."""
    paths: list[Path | zipfile.Path] = [
        zipfile.Path(entry) if zipfile.is_zipfile(entry) else Path(entry).absolute()
        for entry in sys.path
    ]
    for part in module.removeprefix(f"{PACKAGE}.").split("."):
        children = (child for path in paths if path.is_dir() for child in path.iterdir())
        paths = [child for child in children if module_name([child.name]) == f"{PACKAGE}.{part}"]
    return paths


sys.meta_path.append(_Finder())
