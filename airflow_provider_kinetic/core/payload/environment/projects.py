"""Reading a pyproject.toml: its dependencies, its workspace and its settings for uv."""

from __future__ import annotations

import functools
import importlib.metadata
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from airflow_provider_kinetic.core.payload.environment import project_layout, requirement_files
from airflow_provider_kinetic.core.payload.environment.project_layout import lookup
from airflow_provider_kinetic.core.payload.environment.requirement_files import (
    is_airflow,
    project_name,
)
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.install.uv_settings import Settings

# The settings of uv that decide what is installed. The others describe the user's machine.
_INSTALL_SETTINGS = (
    *("index-url", "extra-index-url", "no-index", "find-links", "index-strategy", "resolution"),
    *("override-dependencies", "constraint-dependencies", "exclude-dependencies", "prerelease"),
    *("dependency-metadata", "exclude-newer", "exclude-newer-package", "allow-insecure-host"),
    *("no-build", "no-build-package", "no-binary", "no-binary-package", "no-build-isolation"),
    *("no-build-isolation-package", "build-constraint-dependencies", "extra-build-dependencies"),
    *("extra-build-variables", "config-settings", "config-settings-package"),
)
_COMPILING_BACKENDS = ("maturin", "mesonpy", "scikit_build_core")
# A folder in the job's source, and on its import path.
METADATA_FOLDER = ".kinetic-metadata"


class Project:
    """One pyproject.toml."""

    def __init__(self, file: Path) -> None:
        # The DAGs' folder is often a link into the project, so its ".." is not the link's parent.
        self.file = file.parent.resolve() / file.name
        self.root = self.file.parent
        self.document = requirement_files.read_toml(self.file)
        self.name: str = canonicalize_name(str(self.get("project", "name") or ""))

    def get(self, *keys: str) -> Any:
        return lookup(self.document, *keys)

    @property
    def is_project(self) -> bool:
        """False for a file that only configures tools."""
        tables = (("project",), ("tool", "poetry"), ("tool", "uv", "workspace"))
        return any(self.get(*keys) is not None for keys in tables)

    @property
    def packages(self) -> list[Path]:
        if not self.is_project:
            return []
        return project_layout.of_project(self.root, self.name, self.get("tool"))

    @property
    def requires_python(self) -> SpecifierSet:
        try:
            return SpecifierSet(str(self.get("project", "requires-python") or ""))
        except InvalidSpecifier:
            problem = "has a requires-python that is not valid; write it like '>=3.12'"
            raise self._error(problem) from None

    @property
    def extras(self) -> dict[str, Any]:
        table = self._table("project", "optional-dependencies")
        return {canonicalize_name(name): lines for name, lines in table.items()}

    def dependencies(self, extra: str = "") -> list[str]:
        """Return the checked lines of ``[project] dependencies``, or those of one extra."""
        lines = self.extras.get(extra) if extra else self.get("project", "dependencies")
        if lines is None and extra:
            raise self._error(f"has no extra named {extra!r}; correct the name")
        if lines is None and self.get("tool", "poetry", "dependencies") is not None:
            raise requirement_files.needs_export(self.file, "Poetry")
        is_dynamic = "dependencies" in self._list("project", "dynamic")
        if lines is None and not is_dynamic and isinstance(self.document.get("project", {}), dict):
            return []
        if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
            raise self._error(
                "has no plain list of [project] dependencies; add one, or put a requirements.txt "
                "beside it"
            )
        for line in lines:
            requirement_files.check_requirement(str(self.file), line, needs_name=True)
        return lines

    @functools.cached_property
    def workspace(self) -> Project:
        """The root of the uv workspace that this project is in, or else the project itself."""
        for folder in project_layout.folders_above(self.root):
            if folder != self.root and os.access(folder / "pyproject.toml", os.R_OK):
                try:
                    above = Project(folder / "pyproject.toml")
                except ConfigurationError:
                    break
                return above if self.root in above._member_folders() else self
        return self

    @property
    def lock(self) -> Path:
        return self.workspace.root / "uv.lock"

    def sources(self, name: str, extras: Set[str]) -> list[dict[str, Any]]:
        """Return the entries of ``[tool.uv.sources]`` for a dependency, with absolute paths."""
        for owner in (self, self.workspace):
            table = owner._table("tool", "uv", "sources")
            given = {project_name(key): value for key, value in table.items()}.get(name)
            if given is not None:
                entries = owner._tables(given, f"source for {name}")
                return [
                    owner._with_absolute_path(entry)
                    for entry in entries
                    if "group" not in entry and project_name(entry.get("extra", "")) in extras
                ]
        return []

    def member(self, name: str) -> Project:
        """Return the project of that name in this one's workspace."""
        for folder in (self.workspace.root, *self.workspace._member_folders()):
            if (member := Project(folder / "pyproject.toml")).name == name:
                return member
        raise self._error(f"takes {name} from its workspace, which has no such member; add it")

    @functools.cached_property
    def uv_settings(self) -> Settings:
        """The indexes and other install settings of ``[tool.uv]`` and uv.toml."""
        given = self._table("tool", "uv")
        if (self.root / "uv.toml").is_file():
            given = given | requirement_files.read_toml(self.root / "uv.toml")
        settings = {key: given[key] for key in _INSTALL_SETTINGS if key in given}
        for key in ("find-links", "override-dependencies", "constraint-dependencies"):
            if not isinstance(settings.get(key, []), list):
                raise self._error(f"has a {key} for uv that is not a list; correct it")
        if "find-links" in settings:
            settings["find-links"] = [self._uri(link) for link in settings["find-links"]]
        if indexes := self._tables(given.get("index", []), "index"):
            settings["index"] = [{**each, "url": self._uri(each.get("url"))} for each in indexes]
        # The settings travel as JSON, which has no dates.
        return dict(json.loads(json.dumps(settings, default=lambda date: date.isoformat())))

    def _member_folders(self) -> list[Path]:
        def matches(key: str) -> set[Path]:
            patterns = self._list("tool", "uv", "workspace", key)
            relative = [os.path.relpath(self.root / str(each), self.root) for each in patterns]
            found = (path for each in relative if each != "." for path in self.root.glob(each))
            return {Path(os.path.normpath(path)) for path in found}

        folders = sorted(matches("members") - matches("exclude"))
        return [folder for folder in folders if (folder / "pyproject.toml").is_file()]

    def _with_absolute_path(self, source: dict[str, Any]) -> dict[str, Any]:
        source = {key: value for key, value in source.items() if key != "extra"}
        if "path" in source:
            source["path"] = os.path.normpath(self.root / str(source["path"]))
        return source

    def _uri(self, place: Any) -> str:
        if not isinstance(place, str):
            raise self._error("has an index or a link without a URL; correct it")
        is_url = "://" in place or place.startswith("${")
        return place if is_url else Path(os.path.normpath(self.root / place)).as_uri()

    def _table(self, *keys: str) -> dict[str, Any]:
        return value if isinstance(value := self.get(*keys), dict) else {}

    def _list(self, *keys: str) -> list[Any]:
        return value if isinstance(value := self.get(*keys), list) else []

    def _tables(self, value: Any, what: str) -> list[dict[str, Any]]:
        tables = value if isinstance(value, list) else [value]
        if not all(isinstance(table, dict) for table in tables):
            raise self._error(f"has a {what} in [tool.uv] that is not a table; correct it")
        return tables

    def _error(self, problem: str) -> ConfigurationError:
        return ConfigurationError(f"{self.file} {problem}.")


def nearest(folder: Path) -> Project | None:
    """Return the project in a folder or the nearest one above it."""
    for parent in project_layout.folders_above(folder):
        file = parent / "pyproject.toml"
        if os.access(file, os.R_OK) and (project := Project(file)).is_project:
            return project
    return None


@dataclass
class Dependencies:
    """Projects whose code is sent, and what they need from an index or a URL.

    A workspace member or a path is not installed. It is sent too, and its own needs are added.
    """

    # Whether to leave out Airflow, which a project needs for its DAGs and a job does not.
    without_airflow: bool
    projects: dict[Path, Project] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    sources: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    # For each project's file and extra, the markers under which it has been added.
    _added: dict[tuple[Path, str], list[str]] = field(default_factory=dict)

    def add(self, project: Project, extras: Iterable[str] = (), marker: str = "") -> None:
        """Add a project with some of its extras, where the environment ``marker`` holds."""
        self.projects.setdefault(project.file, project)
        chosen = {"", *map(project_name, extras)}
        for extra in sorted(chosen):
            markers = self._added.setdefault((project.file, extra), [])
            # A marker that only narrows an earlier one adds nothing, which also ends a cycle.
            if not any(each in ("", marker) or f"({each})" in marker for each in markers):
                markers.append(marker)
                for line in project.dependencies(extra):
                    if not (self.without_airflow and is_airflow(line)):
                        self._add_line(project, line, chosen, marker)

    def extras_of(self, project: Project) -> set[str]:
        """Return the extras of a project that are in use. Its plain dependencies are ``""``."""
        return {extra for file, extra in self._added if file == project.file}

    @property
    def uv_settings(self) -> Settings:
        """The settings of the first project's workspace, with every index and source in use."""
        projects = list(self.projects.values())
        if not projects:
            return {}
        settings = {**projects[0].workspace.uv_settings, "sources": dict(self.sources)}
        named = {entry.get("index") for entries in self.sources.values() for entry in entries}
        indexes: dict[str, Any] = {}
        for owner in (projects[0].workspace, *projects):
            for index in owner.uv_settings.get("index", ()):
                if not index.get("explicit") or index.get("default") or index.get("name") in named:
                    indexes.setdefault(index.get("name", index["url"]), index)
        if unknown := named - {None, *indexes}:
            raise ConfigurationError(
                f"{projects[0].file} has a source with the index {unknown.pop()!r}, which is not "
                "declared; add it under [[tool.uv.index]]."
            )
        settings["index"] = list(indexes.values())
        return {key: value for key, value in settings.items() if value not in ([], {})}

    def _add_line(self, project: Project, line: str, extras: Set[str], marker: str) -> None:
        requirement, name = Requirement(line), project_name(line)
        both = " and ".join(f"({each})" for each in (marker, requirement.marker) if each)
        if name == project.name:
            self.add(project, requirement.extras, both)
            return
        sources = project.sources(name, extras)
        for source in sources:
            if source.get("workspace") or Path(source.get("path", os.devnull)).is_dir():
                self.add(_local_project(project, name, source), requirement.extras, both)
                return
            if "path" in source:
                if not Path(source["path"]).is_file():
                    raise ConfigurationError(
                        f"{project.file} takes {name} from {source['path']}, which this machine "
                        "does not have; deploy it with the project, or put it on an index."
                    )
                source["url"] = Path(source.pop("path")).as_uri()
        if sources:
            self.sources.setdefault(name, sources)
        requirement.marker = None
        self.lines.append(f"{requirement} ; {both}" if marker else line)


def _local_project(user: Project, name: str, source: dict[str, Any]) -> Project:
    """Return the project that a path or workspace source names, if its code can just be sent."""
    if source.get("workspace"):
        project = user.member(name)
    elif (file := Path(source["path"], "pyproject.toml")).is_file():
        project = Project(file)
    else:
        project = None
    if project is None or not project.is_project:
        problem = "has no pyproject.toml with a [project] table; add one, or"
    elif str(project.get("build-system", "build-backend")).startswith(_COMPILING_BACKENDS):
        problem = "must be compiled, and a job gets only its source;"
    else:
        return project
    raise ConfigurationError(
        f"{user.file} takes {name} from a folder that {problem} put its wheel on an index."
    )


@contextmanager
def metadata_files(projects: Sequence[Project]) -> Iterator[dict[str, Path]]:
    """Yield a temporary METADATA file for each project, by its path in the job's source."""
    with tempfile.TemporaryDirectory() as folder:
        found = {}
        for number, project in enumerate(projects):
            if project.name and project.packages:
                text = (
                    f"Metadata-Version: 2.1\nName: {project.name}\nVersion: {_version(project)}\n"
                )
                (file := Path(folder, str(number))).write_text(text, encoding="utf-8")
                info = f"{project.name.replace('-', '_')}.dist-info"
                found[f"{METADATA_FOLDER}/{info}/METADATA"] = file
        yield found


def _version(project: Project) -> str:
    """Return the project's version. One that only a build works out is the worker's, if any."""
    try:
        return str(project.get("project", "version") or importlib.metadata.version(project.name))
    except importlib.metadata.PackageNotFoundError:
        return "0+unknown"
