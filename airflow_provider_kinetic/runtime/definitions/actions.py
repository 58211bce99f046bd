"""Functions that a call's pickle invokes to rebuild modules."""

from __future__ import annotations

import ast
import copy
import importlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType
from typing import Any

from airflow_provider_kinetic.exceptions import ConfigurationError, PackagingError
from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.definitions import call_file, generators
from airflow_provider_kinetic.runtime.definitions.import_hook import after_import
from airflow_provider_kinetic.runtime.definitions.rebuilt_module import RebuiltModule
from airflow_provider_kinetic.runtime.definitions.source_file import DAG_FILE_PREFIX, SourceFile
from airflow_provider_kinetic.runtime.definitions.statements import Statement

# The task's accelerator decides these.
_HARDWARE_VARIABLES = ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS", "JAX_PLATFORM_NAME")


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


def repeat(
    module: RebuiltModule,
    place: tuple[int, int, str],
    values: Mapping[str, object],
    local: Mapping[str, object],
    waits_for: str | None,
    is_needed: bool,
    is_for_children: bool,
) -> None:
    """Take the step ``Repeat``. ``place`` has the statement's index, line and text."""
    index, line, text = place
    [node] = ast.parse("\n" * (line - 1) + text).body

    def run(_: object = None) -> None:
        variables = dict(os.environ)
        try:
            with _log_files_kept():
                module.repeat(Statement(index, node), values, local)
        except (Exception, SystemExit) as error:
            problem = f"Line {line} of {module.source.filename} fails in the job ({error!r})"
            if is_needed:
                raise ConfigurationError(
                    f"{problem}. If only the worker needs it, assign its result to a name, which "
                    "keeps it from being repeated; otherwise give the job what it lacks."
                ) from error
            if not isinstance(error, ImportError | NameError):
                print(f"Warning: {problem}", file=sys.stderr)
        for name in _HARDWARE_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(variables)  # The task's own and the runner's win.

    if is_for_children or not call_file.is_in_child():
        after_import(waits_for or "builtins", run)


@contextmanager
def _log_files_kept() -> Iterator[None]:
    """Have new file handlers append. In a local job, "w" would empty the script's own log."""
    import logging

    def appending(
        handler: logging.FileHandler, filename: str, mode: str = "a", *args: Any, **kwargs: Any
    ) -> None:
        original(handler, filename, "a", *args, **kwargs)

    original = logging.FileHandler.__init__
    logging.FileHandler.__init__ = appending  # type: ignore[assignment]
    try:
        yield
    finally:
        logging.FileHandler.__init__ = original  # type: ignore[method-assign]


def set_state(module: str, state: Any) -> None:
    """Take the step ``SetState``. Where several processes run, each has only its own seed."""
    if Ranks.own().world_size == 1 and not call_file.is_in_child():
        generators.SHARED.append(module)
        after_import(module, lambda _: generators.set_state(module, state))


def import_object(module: str, name: str) -> Any:
    """Return what ``from module import name`` gives."""
    return getattr(__import__(module, fromlist=[name]), name)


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
    """Give a list, set or dict the worker's contents, and keep its identity."""
    target.clear()
    if isinstance(target, list):
        target.extend(contents)
    else:
        target.update(contents)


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
        refill(current, copy.copy(value))
    elif isinstance(owner, type):
        setattr(owner, name, value)
    else:  # The object's own __setattr__ has already run, on the worker.
        vars(owner)[name] = value
