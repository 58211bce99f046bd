"""Choosing a job's requirements and Python, from its declared files and its import statements."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from airflow_provider_kinetic.core.images.choice import PYTHON, python_in_name
from airflow_provider_kinetic.core.payload.environment import (
    frameworks,
    needed_imports,
    project_layout,
    projects,
    python_version,
    requirements,
)
from airflow_provider_kinetic.core.payload.environment.requirements import JobRequirements
from airflow_provider_kinetic.core.payload.request import Request
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import LogFn


@dataclass(frozen=True)
class JobEnvironment:
    """The Python that a job runs on, and the packages that it lists."""

    python: str
    listed: JobRequirements
    # The listed requirements, as the installer gets them for that Python.
    lines: list[str]


def choose(request: Request, log: LogFn) -> JobEnvironment:
    """Return a request's environment. Nothing that is decided later changes it."""
    given, image = request.options.requirements, request.chosen_image
    listed = requirements.find(
        given,
        request.requirements_folder,
        discover=not request.own_image,
        dag_zip=request.call.dag_zip,
    )
    if listed.is_absent:
        listed = _project_above(request, log) or listed
    if not request.capabilities.shares_worker_files:
        worker_only = request.call.bundle_root.absolute().as_uri() if image else "file://"
        requirements.refuse_worker_paths(listed, worker_only)
    python = python_version.choose(request.options.python, listed.requires_python, image)
    if request.capabilities.runs_images:
        python_version.check_image(python, image)
    for note in listed.notes:
        log(note)
    if python != PYTHON:
        log(f"The job runs on Python {python}, and the worker has {PYTHON}")
    lines = listed.lines.requirements
    if listed.lock:
        lines = listed.lock.without_foreign_hashes(lines, python)
    return JobEnvironment(python, listed, lines)


def _project_above(request: Request, log: LogFn) -> JobRequirements | None:
    """Return the nearest project's requirements, if the job imports what it would lack."""
    folders = project_layout.folders_above(request.requirements_folder)
    if not any(os.access(folder / "pyproject.toml", os.R_OK) for folder in folders):
        return None
    needed = needed_imports.of_call(request.call, request.sources())
    added = frameworks.names_for(needed)
    is_on_worker = not request.capabilities.runs_images and request.options.python in (None, PYTHON)
    lacking = needed_imports.missing_on_worker(needed) if is_on_worker else set()
    # A job that needs a framework which the worker lacks starts from a bare Python too.
    missing = lacking
    if not is_on_worker or lacking & added:
        missing = needed_imports.missing_after(needed, added)
    if not missing and not lacking:
        return None
    image = request.chosen_image
    try:
        if not (project := projects.nearest(request.requirements_folder)):
            return None
        listed = requirements.of_project(project, needs_fresh_lock=True)
    except ConfigurationError as error:
        if missing and not image:
            raise
        log(f"The job goes without the project above it: {error}")
        return None
    # A framework is added anyway, so it counts only if the project has a version of its own.
    if not missing and not added & listed.names:
        return None
    log(f"Using {listed.origin}, as the job imports {', '.join(sorted(missing or lacking))}")
    # An image whose name has no version is taken to have the worker's Python.
    if image and not request.options.python and python_in_name(image) in (None, PYTHON):
        return replace(listed, requires_python={})
    return listed
