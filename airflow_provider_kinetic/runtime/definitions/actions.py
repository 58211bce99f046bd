"""Functions that a call's pickle invokes to rebuild modules."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

from airflow_provider_kinetic.exceptions import PackagingError
from airflow_provider_kinetic.runtime.definitions.rebuilt_module import RebuiltModule
from airflow_provider_kinetic.runtime.definitions.source_file import DAG_FILE_PREFIX, SourceFile


def create_module(
    name: str, worker_name: str, source: SourceFile, attributes: Mapping[str, Any]
) -> RebuiltModule:
    """Return a new, empty module under the name by which jobs know it."""
    rebuilt = RebuiltModule(name, source, attributes)
    if worker_name.startswith(DAG_FILE_PREFIX):
        sys.modules[worker_name] = rebuilt.module  # A value may hold Airflow's name for the file.
    return rebuilt


def compile_function(source: SourceFile, line: int, name: str, number: int) -> CodeType:
    """Return the code of a function, compiled by this Python.

    :param number: Which of the functions on that line it is, as a line may have several lambdas.
    """
    try:
        return source.functions_at(line, name)[number]
    except SyntaxError as error:
        raise PackagingError(
            f"The job's Python cannot read line {error.lineno} of {source.filename} ({error.msg}); "
            "choose a newer one with python=."
        ) from None


def import_object(module: str, name: str) -> Any:
    """Return what ``from module import name`` gives."""
    return getattr(__import__(module, fromlist=[name]), name)


def import_if_present(modules: Iterable[str]) -> None:
    """Import submodules that the code may use. The job's version of a library may lack one."""
    for module in modules:
        with suppress(ImportError):
            importlib.import_module(module)


def set_attributes(
    module: RebuiltModule,
    index: int,
    path: Iterable[str],
    values: Mapping[str, object],
    deleted: Iterable[str],
) -> None:
    """Give the class or function that a statement made the attributes that it has on the worker."""
    target = module.product(index, path)
    for name, value in values.items():
        setattr(target, name, value)
    for name in deleted:
        if name in vars(target):
            delattr(target, name)


def refill(target: Any, contents: Any) -> None:
    """Give a list, set, dict or plain object the worker's contents, and keep its identity."""
    if isinstance(target, list):
        target[:] = contents
    elif isinstance(target, set | dict):
        target.clear()
        target.update(contents)
    else:
        vars(target).update(contents)


def change_module(module: str, path: Iterable[str], name: str, value: object) -> None:
    """Repeat a change that the worker made to a user's module, or to a class or object in it."""
    try:
        owner = importlib.import_module(module)
    except ImportError:
        return  # The code's own import fails too, or it never runs.
    for step in path:
        owner = getattr(owner, step)
    current = vars(owner).get(name)
    if isinstance(current, list | set | dict) and type(current) is type(value):
        # Other modules may have imported it by name.
        refill(current, value)
    elif isinstance(owner, type):
        setattr(owner, name, value)
    else:  # The object's own __setattr__ has already run, on the worker.
        vars(owner)[name] = value
