"""Finding and reading a job's requirements."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.specifiers import SpecifierSet

from airflow_provider_kinetic.core.config.options import Requirements
from airflow_provider_kinetic.core.payload.environment import requirement_files
from airflow_provider_kinetic.core.payload.environment.projects import Dependencies, Project
from airflow_provider_kinetic.core.payload.environment.requirement_files import (
    RequirementLines,
    is_airflow,
    project_name,
)
from airflow_provider_kinetic.core.payload.environment.uv_lock import Lock
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.install.installer import HASH
from airflow_provider_kinetic.runtime.install.uv_settings import Settings, texts
from airflow_provider_kinetic.runtime.process.masking import mask_urls


@dataclass(frozen=True)
class JobRequirements:
    """A job's parsed requirements, and the file or argument that they came from."""

    lines: RequirementLines
    origin: str
    # Whether nothing was given and no file was found.
    is_absent: bool = False
    # The projects whose own packages are sent with the job.
    projects: list[Project] = field(default_factory=list)
    lock: Lock | None = None
    uv_settings: Settings = field(default_factory=dict)
    # The requires-python of each file that has one.
    requires_python: dict[Path, SpecifierSet] = field(default_factory=dict)
    # Lines for the task's log.
    notes: list[str] = field(default_factory=list)

    @property
    def packages(self) -> list[Path]:
        return [path for project in self.projects for path in project.packages]

    @property
    def names(self) -> set[str]:
        """The normalised names of the required packages."""
        return {project_name(line) for line in self.lines.requirements}


def find(
    requirements: Requirements | None,
    base: Path,
    *,
    discover: bool = True,
    dag_zip: Path | None = None,
) -> JobRequirements:
    """Read the task's ``requirements=``, or else the requirements file found in ``base``.

    :param dag_zip: The zip that holds the DAG file. A requirements file in it comes first.
    """
    if isinstance(requirements, str | os.PathLike):
        path = base / os.path.expanduser(requirements)  # noqa: PTH111
        if path.name == "uv.lock":
            return _of_lock(path)
        if path.suffix.lower() == ".toml":
            named = of_project(Project(path), without_airflow=False)
            if any(map(is_airflow, named.names)):
                named.notes.append(
                    f"The job installs Airflow too, as requirements= names {path}, which lists it. "
                    "To leave it out, remove requirements= or name the project's uv.lock."
                )
            return named
        if dag_zip and requirement_files.is_file(dag_zip / requirements):
            path = dag_zip / requirements
        return _of_lines(requirement_files.read_file(path), str(path), without_airflow=False)
    if requirements is not None or not discover:
        lines = requirement_files.read_list(requirements or (), base)
        return _of_lines(lines, "the task's requirements=", without_airflow=False)
    # A file that is found often serves Airflow too, which the job does not need.
    path, pyproject = base / "requirements.txt", base / "pyproject.toml"
    if dag_zip and requirement_files.is_file(dag_zip / path.name):
        path = dag_zip / path.name
    if requirement_files.is_file(path):
        return _of_lines(requirement_files.read_file(path), str(path), without_airflow=True)
    if pyproject.is_file() and (project := Project(pyproject)).is_project:
        return of_project(project)
    return JobRequirements(RequirementLines(), str(path), is_absent=True)


def of_project(
    project: Project, *, without_airflow: bool = True, needs_fresh_lock: bool = False
) -> JobRequirements:
    """Return a project's dependencies, at the versions in its uv.lock if it has one.

    :param needs_fresh_lock: Whether a stale or damaged lock is an error. Otherwise it is passed
        over, with a note.
    """
    dependencies, notes = Dependencies(without_airflow), []
    dependencies.add(project)
    lock, pins = None, []
    try:
        if project.file.name == "pyproject.toml" and project.lock.exists():
            lock = Lock(project)
            lock.check(dependencies)
            pins = lock.export(without_airflow=without_airflow)
    except ConfigurationError as error:
        if needs_fresh_lock:
            raise
        lock = None
        notes.append(f"{error} Until then, the job's versions are not locked.")
    if not lock and (project.root / "poetry.lock").exists():
        refusal = requirement_files.needs_export(project.root / "poetry.lock", "Poetry")
        notes.append(f"{refusal} Until then, the job's versions are not locked.")
    lines = RequirementLines(pins if lock else dependencies.lines)
    found = _with_projects(lines, str(project.file), dependencies, pins)
    if lock:
        found.requires_python[lock.file] = lock.requires_python
    return replace(found, lock=lock, notes=notes)


def _of_lock(path: Path) -> JobRequirements:
    for file in (path, path.with_name("pyproject.toml")):
        if not file.is_file():
            raise ConfigurationError(
                f"There is no {file}, and a job needs both a uv.lock and its pyproject.toml; "
                "correct the path, or deploy both files."
            )
    return of_project(Project(path.with_name("pyproject.toml")), needs_fresh_lock=True)


def _of_lines(lines: RequirementLines, origin: str, *, without_airflow: bool) -> JobRequirements:
    """Add to parsed lines the dependencies of the projects that they name, as with ``-e .``."""
    if without_airflow:
        lines.requirements = [line for line in lines.requirements if not is_airflow(line)]
        lines.options = [line for line in lines.options if "/apache/airflow/" not in line]
    dependencies = Dependencies(without_airflow)
    for line in lines.projects:
        project = Project(line.file)
        if not (without_airflow and is_airflow(project.name)):
            dependencies.add(project, line.extras, line.marker)
    pins = [line for line in lines.requirements if re.match(r"[^;]*(==|@)", line)]
    lines.requirements += dependencies.lines
    return _with_projects(lines, origin, dependencies, pins)


def _with_projects(
    lines: RequirementLines, origin: str, dependencies: Dependencies, pins: list[str]
) -> JobRequirements:
    """Return the lines with the projects' settings, changed so that they cannot undo ``pins``."""
    settings, pinned = dependencies.uv_settings, set(map(project_name, pins))
    # A pin names the very commit or file, where a source may name a branch.
    for name in {project_name(line) for line in pins if " @ " in line}:
        settings.get("sources", {}).pop(name, None)
    # An override replaces every requirement of its package, a pin too.
    if overrides := settings.get("override-dependencies"):
        names = {project_name(each) for each in overrides if isinstance(each, str)} & pinned
        kept = [o for o in overrides if not isinstance(o, str) or project_name(o) not in names]
        exact = [HASH.sub("", line) for line in pins if project_name(line) in names]
        settings["override-dependencies"] = [*kept, *exact]
    projects = list(dependencies.projects.values())
    required = {each.file: each.requires_python for each in projects if each.requires_python}
    return JobRequirements(
        lines, origin, projects=projects, uv_settings=settings, requires_python=required
    )


def refuse_worker_paths(needs: JobRequirements, under: str) -> None:
    """Raise if a line has a file:// URI that starts with ``under``, a path that pods lack."""
    roots = [project.workspace.root.as_uri() for project in needs.projects]
    for line in (*needs.lines.options, *needs.lines.requirements, *texts(needs.uv_settings)):
        if any(prefix in line for prefix in (under, *roots)):
            shown = mask_urls(line)[:200]
            raise ConfigurationError(
                f"{needs.origin} has {shown!r}, a path that a pod does not have; name a "
                "version on an index instead."
            )
