"""Checks on a task that can be made while its DAG file is parsed, and failing without a retry."""

from __future__ import annotations

import inspect
import os
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.airflow_support.moved_names import AirflowFailException
from airflow_provider_kinetic.core.config import option_rules, options
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError


def check_options(arguments: Mapping[str, Any]) -> None:
    """Check the job options among a task's arguments, except templates and XCom references."""
    known = {name: value for name, value in arguments.items() if name in options.OPTION_NAMES}
    for name in options.TEMPLATED_OPTIONS:
        if is_rendered_later(known.get(name)):
            del known[name]
    if isinstance(names := known.get("accelerator"), list | tuple):
        known["accelerator"] = ["cpu" if is_rendered_later(name) else name for name in names]
    if isinstance(variables := known.get("env_vars"), Mapping):
        known["env_vars"] = {k: "" if is_rendered_later(v) else v for k, v in variables.items()}
    options.check(known)
    if arguments.get("deferrable") not in (None, True, False):
        raise ConfigurationError(
            f"deferrable cannot be {arguments['deferrable']!r}; give True, False or None."
        )


def check_requirements_file(requirements: object) -> None:
    """Raise ``ConfigurationError`` if a DAG file that is being parsed names a missing file.

    Only later does Airflow say which file a DAG is from, so any file on the stack may be it. An
    absolute path outside their folders may exist on the workers alone.
    """
    if not isinstance(requirements, str | os.PathLike):
        return
    path = Path(os.path.expanduser(requirements))  # noqa: PTH111 - unlike Path's, it never raises
    files = (frame.f_globals.get("__file__") for frame, _ in traceback.walk_stack(None))
    folders = {Path(file).absolute().parent for file in files if file}
    if any(os.path.exists(folder / path) or not folder.is_dir() for folder in folders):  # noqa: PTH110
        return  # What is no folder is in a zip.
    if not path.is_absolute() or any(map(path.is_relative_to, folders)):
        raise ConfigurationError(
            f"requirements={str(path)!r} names no file; give a path from the DAG file's folder, "
            "or a list of packages, such as ['torch']."
        )


def check_names(names: Iterable[str], accepted: Collection[str]) -> None:
    """Raise ``ConfigurationError`` for an unknown option, and suggest a name that is close."""
    for name in names:
        if name not in accepted and not name.startswith("_"):
            if nearest := option_rules.closest(name, accepted):
                raise ConfigurationError(f"There is no option {name!r}; did you mean {nearest!r}?")
            raise ConfigurationError(
                f"There is no option {name!r}; a job's are {', '.join(options.OPTION_NAMES)}."
            )


def is_rendered_later(value: object) -> bool:
    """Return whether Airflow resolves the value at run time: a template, XComArg or function."""
    if isinstance(value, str):
        return "{{" in value or "{%" in value
    return hasattr(value, "iter_references") or inspect.isfunction(value)


@contextmanager
def airflow_errors() -> Iterator[None]:
    """Re-raise a non-retryable ``KineticError`` so that Airflow fails the task without a retry.

    The new exception subclasses both the original class and ``AirflowFailException``.
    """
    try:
        yield
    except KineticError as error:
        if error.retryable:
            raise error from None
        original = type(error)
        bases = (original, AirflowFailException)
        members = {"__module__": original.__module__, "retryable": False}
        raise type(original.__name__, bases, members)(*error.args) from None
