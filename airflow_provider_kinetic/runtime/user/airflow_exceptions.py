"""Stand-ins for the exceptions with which a function skips or fails its task, as a job has no
Airflow. The worker recognises them by name in a ``Failure``, and raises Airflow's own.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterable
from types import ModuleType

from airflow_provider_kinetic.runtime.contract.scratch import Scratch

# The classes that a job's code may import, and the modules that it may import them from.
NAMES = ("AirflowException", "AirflowFailException", "AirflowSkipException")
MODULES = ("airflow.exceptions", "airflow.sdk.exceptions")


class AirflowException(Exception):
    """Fails the try, as any other exception does."""

    __module__ = "airflow.exceptions"


class AirflowFailException(AirflowException):
    """Fails the task without a retry."""

    __module__ = "airflow.exceptions"


class AirflowSkipException(AirflowException):
    """Skips the task."""

    __module__ = "airflow.exceptions"


def install() -> None:
    """Make ``NAMES`` importable from ``MODULES``, in this process and those that it starts.

    The modules are real files, so that a process started with ``spawn`` finds them too. They hide
    the worker's Airflow from a local job, where importing it would reconfigure logging.
    """
    scratch = Scratch.own()
    folder = scratch.stand_ins
    if str(folder) in sys.path:
        return
    with scratch.once("stand-ins") as is_first:
        for module in MODULES if is_first else ():
            path = folder.joinpath(*module.split(".")).with_suffix(".py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_name("__init__.py").write_text("from . import exceptions\n")
            path.write_text(f"from {__name__} import {', '.join(NAMES)}\n")
    sys.path.insert(0, str(folder))
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), inherited]))
    importlib.invalidate_caches()


def import_package() -> ModuleType:
    """Return the stand-in for ``airflow``, as ``import airflow.exceptions`` would bind it."""
    install()
    for module in MODULES:
        importlib.import_module(module)
    return sys.modules["airflow"]


def is_skip(types: Iterable[str]) -> bool:
    """Return whether an exception with these ``Failure.types`` skips its task."""
    return _includes(types, "AirflowSkipException")


def forbids_retry(types: Iterable[str]) -> bool:
    """Return whether an exception with these ``Failure.types`` ends its task for good."""
    return _includes(types, "AirflowFailException", "AirflowSkipException")


def _includes(types: Iterable[str], *names: str) -> bool:
    return not {f"{module}:{name}" for module in MODULES for name in names}.isdisjoint(types)
