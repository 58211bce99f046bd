"""Advice for a job that cannot import the user's own code.

The usual advice, to add a requirement of that name, would install a stranger's package.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
from collections.abc import Set
from pathlib import Path

from airflow_provider_kinetic.core.payload.environment import project_layout, projects
from airflow_provider_kinetic.core.payload.environment.needed_imports import IN_EVERY_JOB
from airflow_provider_kinetic.core.payload.environment.requirement_files import project_name
from airflow_provider_kinetic.core.payload.environment.requirements import JobRequirements
from airflow_provider_kinetic.core.payload.sources import Sources
from airflow_provider_kinetic.exceptions import ConfigurationError

# The advice travels in one environment variable, whose size is limited.
_MAX_NAMES = 100
_INSTALL_FOLDERS = ("site-packages", "dist-packages")


def advice(
    folder: Path, listed: JobRequirements, sources: Sources, imported: Set[str]
) -> dict[str, str]:
    """Return what to say if one of the user's own packages cannot be imported, by its name.

    :param folder: The folder of the DAG file or script.
    :param imported: The modules that the packed call refers to.
    """
    used = {name.partition(".")[0] for name in sources.reachable(imported)}
    used -= IN_EVERY_JOB
    found = {name: text for name in sorted(used) if (text := _on_worker(name))}
    found = {
        name: text
        for name, text in (found | _nearby(folder) | _beside(folder, used, sources)).items()
        if not sources.file_of(name) and project_name(name) not in listed.names
    }
    for path in listed.packages:
        found[path.stem] = f"check the name in {path}, and that no ignore file leaves it behind"
    names = sorted(found, key=lambda name: name not in used)
    return {name: found[name] for name in names[:_MAX_NAMES]}


def _beside(folder: Path, used: Set[str], sources: Sources) -> dict[str, str]:
    """Return the advice for modules beside a DAG file, whose folder is not on Airflow's path."""
    found = {}
    for name in used:
        paths = (folder / f"{name}.py", folder / name / "__init__.py")
        path = next(filter(Path.is_file, paths), None)
        if path and (inside := sources.relative(str(path))):
            parts = Path(inside.removesuffix("/__init__.py").removesuffix(".py")).parts
            remedy = f"import it as {'.'.join(parts)}"
            if not all(part.isidentifier() for part in parts):
                remedy = "add its folder to sys.path at the top of the DAG file"
            found[name] = f"it is your own {inside}, and imports start at the bundle, so {remedy}"
    return found


def _nearby(folder: Path) -> dict[str, str]:
    """Return the advice for the packages of the project or repository that a folder is in."""
    root = project_layout.nearest_root(folder)
    try:
        project = projects.nearest(root)
    except ConfigurationError:
        project = None
    if project:
        packages, remedy = project.packages, f"pass requirements={str(project.file)!r}"
    else:
        packages = project_layout.of_project(root)
        remedy = f"describe it in {root / 'pyproject.toml'} and pass that as requirements="
    return {path.stem: _not_sent(path, remedy) for path in packages}


def _on_worker(name: str) -> str | None:
    """Return the advice for a package that the worker has, unless it came from an index."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    places = [*(spec.submodule_search_locations or ()), spec.origin if spec.has_location else None]
    if not (path := next((Path(place) for place in places if place), None)):
        return None
    remedy = "move it into the DAG bundle, or pass its pyproject.toml as requirements="
    if not set(_INSTALL_FOLDERS) & set(path.parts):
        return _not_sent(path, remedy)
    # An installer leaves this file with a package that it took from a folder or a URL.
    for record in path.parent.glob("*.dist-info/direct_url.json"):
        files = importlib.metadata.Distribution.at(record.parent).files or ()
        if any(file.parts[0] == path.name for file in files):
            return (
                "the worker has it from a folder or a URL and not from an index, so require it "
                f"as '{name} @ URL', or {remedy}"
            )
    return None


def _not_sent(path: Path, remedy: str) -> str:
    return f"it is your own code, in {path}, and was not sent, so {remedy}"
