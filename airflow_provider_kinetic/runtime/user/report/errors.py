"""Converts an exception that the task's function raised into a ``Failure``."""

import errno
import traceback
from pathlib import Path

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import device_memory, left_behind
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.definitions.source_file import (
    AIRFLOW_PACKAGES,
    DAG_FILE_PREFIX,
)
from airflow_provider_kinetic.runtime.user import airflow_exceptions
from airflow_provider_kinetic.runtime.user.report import missing_imports


def failure_from(error: BaseException, requirements_origin: str) -> Failure:
    """Classify an exception, and add a hint to its message if the cause is a common one.

    :param requirements_origin: Where the job's requirements came from, for the hint about a missing
        package.
    """
    # Drop the calling module's frames, so that the traceback starts at the user's code.
    frames = error.__traceback__
    callers_globals = frames.tb_frame.f_globals if frames else None
    while frames and frames.tb_frame.f_globals is callers_globals:
        frames = frames.tb_next
    trace = "".join(traceback.format_exception(type(error), error, frames))
    try:
        message = f"{type(error).__qualname__}: {error}".removesuffix(": ")
    except Exception:
        message = type(error).__qualname__
    if isinstance(error, ImportError) and _is_worker_module(error):
        hint = "a job has neither Airflow nor the DAG file, so pass plain values as arguments"
        return Failure(Cause.PACKAGING, f"{message}; {hint}.", trace, retryable=False)
    if remedy := missing_imports.remedy(error, requirements_origin):
        return Failure(Cause.ENVIRONMENT, f"{message}; {remedy}.", trace, retryable=False)
    if isinstance(error, ConfigurationError):
        return Failure(Cause.CONFIGURATION, str(error), trace, retryable=False)
    if reason := left_behind.explain(Scratch.own(), f"{message}\n{error.__cause__ or ''}"):
        message = f"{message.removesuffix('.')}. {reason}"
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        message += f". {Failure.disk_full(error.filename or Scratch.own().root).message}"
    if isinstance(error, SystemExit):
        message = f"SystemExit: the function called exit({error.code!r}) instead of returning"
    is_on_device = device_memory.is_used_up(f"{type(error).__name__}: {message}")
    cause = Cause.MEMORY if is_on_device or isinstance(error, MemoryError) else Cause.REMOTE
    type_names = tuple(f"{base.__module__}:{base.__qualname__}" for base in type(error).__mro__)
    retryable = not airflow_exceptions.forbids_retry(type_names)
    return Failure(cause, message, trace, retryable, type_names, is_on_device)


def _is_worker_module(error: ImportError) -> bool:
    """Return whether an import failed because it needs Airflow or the DAG file."""
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").partition(".")[0]
        return package in AIRFLOW_PACKAGES or package.startswith(DAG_FILE_PREFIX)
    return Path(error.path or "").is_relative_to(Scratch.own().stand_ins)
