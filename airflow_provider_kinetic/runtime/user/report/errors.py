"""Converts the function's exception into a ``Failure``, with a remedy if one is known."""

from __future__ import annotations

import errno
import json
import os
import re
import sys
import traceback
from pathlib import Path

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import failure_causes, left_behind
from airflow_provider_kinetic.runtime.contract.protocol import OWN_PACKAGES_VARIABLE, Cause, Failure
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.contract.shards import INDEX_NAME
from airflow_provider_kinetic.runtime.definitions.source_file import (
    AIRFLOW_PACKAGES,
    DAG_FILE_PREFIX,
)
from airflow_provider_kinetic.runtime.user import airflow_exceptions

# PyPI project names by top-level module, for projects that are not named after their module.
_PROJECTS = {
    "absl": "absl-py",
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "Crypto": "pycryptodome",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "distutils": "setuptools",
    "dotenv": "python-dotenv",
    "faiss": "faiss-cpu",
    "fitz": "pymupdf",
    "git": "gitpython",
    "hydra": "hydra-core",
    "googleapiclient": "google-api-python-client",
    "grpc": "grpcio",
    "jwt": "pyjwt",
    "IPython": "ipython",
    "mpl_toolkits": "matplotlib",
    "orbax": "orbax-checkpoint",
    "PIL": "pillow",
    "pkg_resources": "setuptools<81",
    "psycopg2": "psycopg2-binary",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "tree": "dm-tree",
    "umap": "umap-learn",
    "vertexai": "google-cloud-aiplatform",
    "yaml": "pyyaml",
}
# Corrections to the project names that _google_project derives from an import.
_GOOGLE_PROJECTS = {
    "google-cloud-secretmanager": "google-cloud-secret-manager",
    "google-oauth2": "google-auth",
    "google-protobuf": "protobuf",
}
_GOOGLE_IMPORT = re.compile(r"\bgoogle((?:(?:\.| import )cloud)?(?:\.| import )\w+)")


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
    if remedy := _import_remedy(error, requirements_origin):
        return Failure(Cause.ENVIRONMENT, f"{message}; {remedy}.", trace, retryable=False)
    if isinstance(error, ConfigurationError):
        return Failure(Cause.CONFIGURATION, str(error), trace, retryable=False)
    text = f"{message}\n{error.__cause__ or ''}"
    if reason := _explain_absent_input(text) or left_behind.explain(Scratch.own(), text):
        message = f"{message.removesuffix('.')}. {reason}"
    if isinstance(error, FileNotFoundError) and f"{Scratch.own().outputs}/{INDEX_NAME}" in message:
        message += ". The index is written when the job ends; read it in a later task."
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        message += f". {Failure.disk_full(error.filename or Scratch.own().root).message}"
    if isinstance(error, SystemExit):
        message = f"SystemExit: the function called exit({error.code!r}) instead of returning"
    is_on_device = failure_causes.is_out_of_device_memory(f"{type(error).__name__}: {message}")
    cause = Cause.MEMORY if is_on_device or isinstance(error, MemoryError) else Cause.REMOTE
    type_names = tuple(f"{base.__module__}:{base.__qualname__}" for base in type(error).__mro__)
    retryable = not airflow_exceptions.forbids_retry(type_names)
    return Failure(cause, message, trace, retryable, type_names, is_on_device)


def _explain_absent_input(error: str) -> str:
    """Return a hint if an error's text has the path of a ``Data`` that this job was not given."""
    scratch = Scratch.own()
    for folder in (scratch.inputs, scratch.shared_inputs):
        for path in re.findall(rf"{re.escape(str(folder))}/[\w-]{{1,64}}(?=/)", error):
            if not Path(path).exists():
                return (
                    "That is the path of an earlier job's input, as an adapter records for its "
                    "base model; pass the same Data to this task too."
                )
    return ""


def _is_worker_module(error: ImportError) -> bool:
    """Return whether an import failed because it needs Airflow or the DAG file."""
    if isinstance(error, ModuleNotFoundError):
        package = (error.name or "").partition(".")[0]
        return package in AIRFLOW_PACKAGES or package.startswith(DAG_FILE_PREFIX)
    return Path(error.path or "").is_relative_to(Scratch.own().stand_ins)


def _import_remedy(error: BaseException, origin: str) -> str | None:
    """Return advice on fixing a failed import, or None if no missing package explains the error.

    :param origin: Where the job's requirements came from, such as a file name.
    """
    if not isinstance(error, ImportError) or not error.name:
        return None
    top = error.name.partition(".")[0]
    own: dict[str, str] = json.loads(os.environ.get(OWN_PACKAGES_VARIABLE, "{}"))
    if top in own and isinstance(error, ModuleNotFoundError):
        return own[top]  # A package of that name on an index is a stranger's.
    if top == "google":
        requirement = _google_project(error)
    elif not isinstance(error, ModuleNotFoundError):
        return None
    elif top in sys.stdlib_module_names or top.lstrip("_") in sys.stdlib_module_names:
        return "the job's Python was built without it, so choose another image"
    elif top in sys.modules and top not in _PROJECTS:
        return f"check the name, and the version of {top} in {origin}"
    else:
        requirement = _PROJECTS.get(top, top.replace("_", "-"))
    if requirement is None:
        return None
    if origin.endswith(".toml"):
        return f'add "{requirement}" to the dependencies in {origin}'
    return f"add the line {requirement!r} to {origin}"


def _google_project(error: ImportError) -> str | None:
    """Return the PyPI project for a failed import from ``google``, or None if it is unknown.

    Many projects share that namespace package, so the name is derived from the import statement.
    """
    if not isinstance(error, ModuleNotFoundError) and error.name not in ("google", "google.cloud"):
        return None
    statement = traceback.extract_tb(error.__traceback__)[-1].line
    if not (match := _GOOGLE_IMPORT.search(f"{statement} {error.name}")):
        return None
    project = "google" + re.sub(r"\.| import |_", "-", re.sub(r"_v\d\w*$", "", match[1]))
    return _GOOGLE_PROJECTS.get(project, project)
