"""Reading a uv.lock through ``uv export``, and checking that it matches its pyproject.toml.

``uv export --locked`` cannot do the check: it needs an interpreter of the project's Python, which
the worker may lack, and calls a lock stale wherever the worker has another default index.
"""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Set
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from airflow_provider_kinetic.core.payload.environment import python_version, requirement_files
from airflow_provider_kinetic.core.payload.environment.project_layout import lookup
from airflow_provider_kinetic.core.payload.environment.projects import Dependencies, Project
from airflow_provider_kinetic.core.payload.environment.requirement_files import (
    is_airflow,
    project_name,
)
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.install.installer import HASH, find_uv
from airflow_provider_kinetic.runtime.process.masking import mask_urls

_MAX_LOCK_BYTES = 64 * 2**20
# The sources of a locked package that are folders on this machine.
_FOLDER_SOURCES = {"editable", "virtual", "directory"}


class Lock:
    """The uv.lock of a project, or of its workspace."""

    def __init__(self, project: Project) -> None:
        self.project, self.file = project, project.lock
        self._document = requirement_files.read_toml(self.file, _MAX_LOCK_BYTES)
        self._packages: list[dict[str, Any]] = self._document.get("package", [])

    def export(self, *, without_airflow: bool) -> list[str]:
        """Return a pinned line for each package that the project needs, but for its folders."""
        command = [find_uv() or "uv", "export", "--frozen", "--offline", "--no-cache", "--quiet"]
        command += ["--no-header", "--no-annotate", "--no-default-groups", "--color=never"]
        for package in self._packages:
            if without_airflow and is_airflow(package["name"]):
                command.append(f"--prune={package['name']}")
            elif _FOLDER_SOURCES & package["source"].keys():
                command.append(f"--no-emit-package={package['name']}")
        # Variables such as UV_LOCKED and UV_PROJECT would change the command.
        env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
        done = subprocess.run(
            command, cwd=self.project.root, env=env, capture_output=True, encoding="utf-8"
        )
        if done.returncode:
            reason = " ".join(mask_urls(done.stderr).split())
            raise ConfigurationError(
                f"uv cannot read {self.file} ({reason[:400]}); run 'uv lock', or upgrade uv on "
                "the worker."
            )
        lines = requirement_files.logical_lines(done.stdout, str(self.file))
        return [self._with_uri(line) for _, line in lines]

    def without_foreign_hashes(self, lines: Iterable[str], python: str) -> list[str]:
        """Drop the hashes of wheels for Windows and for other Pythons.

        They are most of a lock, and a job's requirements must fit into a Kubernetes Secret.
        """
        other = re.compile(rf"-cp(?!{python.replace('.', '')})\d+-cp|-pp\d+-|-win\w+\.whl")
        foreign = {
            wheel.get("hash")
            for package in self._packages
            for wheel in package.get("wheels", ())
            if other.search(wheel.get("url", "").rpartition("/")[2])
        }

        def keep(option: re.Match[str]) -> str:
            return "" if option[0].partition("=")[2] in foreign else option[0]

        shortened = ((line, HASH.sub(keep, line)) for line in lines)
        # A line with no hash left would accept any file.
        return [short if HASH.search(short) else line for line, short in shortened]

    def check(self, dependencies: Dependencies) -> None:
        """Raise if the lock was made from other dependencies or settings."""
        try:
            changed = next(self._changes(dependencies), None)
        except (KeyError, TypeError, AttributeError, ValueError):
            raise ConfigurationError(
                f"{self.file} or its pyproject.toml is damaged; run 'uv lock'."
            ) from None
        if changed:
            raise ConfigurationError(
                f"{self.file} is out of date, as {changed} has changed in pyproject.toml; run "
                "'uv lock' and deploy both files."
            )

    def _changes(self, dependencies: Dependencies) -> Iterator[str]:
        locked = {p["name"]: p for p in self._packages if _FOLDER_SOURCES & p["source"].keys()}
        pythons = python_version.allowed(self.requires_python)
        for project in dependencies.projects.values():
            if project.name in locked:
                entries = lookup(locked[project.name], "metadata", "requires-dist") or []
                extras = dependencies.extras_of(project)
                yield from _changed_dependencies(project, extras, entries, pythons)
                yield from _changed_sources(project, entries)
            elif project.name:
                yield f"the project {project.name}"
        for kind in ("override", "constraint"):
            given = self.project.workspace.uv_settings.get(f"{kind}-dependencies", [])
            if all(isinstance(line, str) for line in given):
                entries = lookup(self._document, "manifest", f"{kind}s") or []
                wanted = {(project_name(line), Requirement(line).specifier) for line in given}
                had = {(e["name"], SpecifierSet(e.get("specifier", ""))) for e in entries}
                # The lock keeps no specifier for these.
                sourced = {e["name"] for e in entries if e.keys() & {"git", "url", "path"}}
                sourced |= locked.keys()
                names = {name for name, _ in wanted ^ had} - sourced
                yield from (f"the {kind} of {name}" for name in sorted(names))

    @property
    def requires_python(self) -> SpecifierSet:
        return SpecifierSet(self._document["requires-python"])

    def _with_uri(self, line: str) -> str:
        """Name the package of a line that is the path of a wheel, and make the path absolute."""
        path = re.split(r" ;| --hash", line)[0]
        for package in self._packages:
            if "path" in package["source"] and Path(package["source"]["path"]) == Path(path):
                uri = Path(os.path.normpath(self.file.parent / path)).as_uri()
                return f"{package['name']} @ {uri}{line.removeprefix(path)}"
        return line


def _changed_dependencies(
    project: Project, extras: Set[str], locked: list[dict[str, Any]], pythons: dict[str, str]
) -> Iterator[str]:
    """Yield what differs between a project's dependencies and those that the lock recorded.

    uv rewrites markers and may expand an extra that names another, so the two are compared by
    their effect on this machine, under each Python and with the extras that are in use.
    """
    # The lock keeps no specifier for these.
    direct = {e["name"] for e in locked if e.keys() & {"git", "url", "path", *_FOLDER_SOURCES}}

    def demands(requirements: list[Requirement], env: dict[str, str]) -> set[tuple[str, object]]:
        found: set[tuple[str, object]] = set()
        for each in requirements:
            name, marker = project_name(each.name), each.marker
            applies = not marker or any(marker.evaluate(env | {"extra": e}) for e in extras)
            if applies and name != project.name:
                versions = () if name in direct else each.specifier
                found |= {(name, part) for part in ("", *map(project_name, each.extras))}
                found |= {(name, version) for version in versions}
        return found

    given = [Requirement(line) for extra in extras for line in project.dependencies(extra)]
    recorded = list(map(_as_requirement, locked))
    for minor, full in pythons.items():
        env = {"python_version": minor, "python_full_version": full}
        differences = demands(given, env) ^ demands(recorded, env)
        yield from sorted(f"the dependency {name}" for name, _ in differences)


def _as_requirement(entry: dict[str, Any]) -> Requirement:
    extras = ",".join(entry.get("extras", ()))
    marker = f"; {entry['marker']}" if "marker" in entry else ""
    return Requirement(f"{entry['name']}[{extras}]{entry.get('specifier', '')}{marker}")


def _changed_sources(project: Project, locked: list[dict[str, Any]]) -> Iterator[str]:
    for name in map(project_name, project.dependencies()):
        recorded_text = unquote(str([entry for entry in locked if entry["name"] == name])).lower()
        for source in project.sources(name, {""}):
            places = [source[k] for k in ("git", "url", "rev", "tag", "branch") if k in source]
            for owner in (project, project.workspace):
                indexes = owner.uv_settings.get("index", ())
                places += [i["url"] for i in indexes if i.get("name", "") == source.get("index")]
            # Only an address's last part is compared, as the lock leaves out its credentials.
            ends = [re.split(r"[/@]", re.sub(r"(\.git)?/?([?#].*)?$", "", p))[-1] for p in places]
            if "marker" not in source and any(
                unquote(e).lower() not in recorded_text for e in ends
            ):
                yield f"the source of {name}"
