"""Finding a project's own top-level packages and modules, without building it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.runtime.install.uv_settings import texts

# What a project's root holds besides its code. Such a name counts only if the project declares it.
_NOT_PACKAGES = {
    *("test", "tests", "docs", "examples", "benchmarks", "build", "dist", "dags", "plugins"),
    *("setup", "conftest", "noxfile", "airflow", "webserver_config"),
}
_ROOT_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")


def of_project(root: Path, name: str = "", tool: Any = None) -> list[Path]:
    """Return the packages in ``src/`` or else in the root, and those that the build backend names.

    :param tool: The ``[tool]`` table of the project's pyproject.toml.
    """
    folders = [root / folder for folder in ("src", *_declared_folders(tool))]
    found = [root / path for path in _declared_packages(tool)]
    for folder in folders:
        if folder != root:
            found += filter(_holds_code, _entries(folder))
    if (root / "src" / "__init__.py").is_file() or not found:
        for path in _entries(root):
            is_named = path.name == name.replace("-", "_")
            is_regular = path.is_file() or os.access(path / "__init__.py", os.F_OK)
            if is_named or (is_regular and path.stem not in _NOT_PACKAGES):
                found.append(path)
    # The job has this package already, from the bootstrap zip.
    found = [path for path in found if path.name != "airflow_provider_kinetic"]
    return [path for path in dict.fromkeys(found) if _holds_code(path)]


def folders_above(folder: Path) -> Iterator[Path]:
    """Yield a folder and those above it, as far as the root of its Git repository."""
    folder = folder.resolve()
    for parent in (folder, *folder.parents):
        yield parent
        if os.access(parent / ".git", os.F_OK):
            return


def nearest_root(folder: Path) -> Path:
    """Return the nearest folder that looks like a project's root, or else ``folder``."""
    for parent in folders_above(folder):
        if any(os.access(parent / marker, os.F_OK) for marker in _ROOT_MARKERS):
            return parent
    return folder


def lookup(table: Any, *keys: str) -> Any:
    """Return a value from nested TOML tables, or None if it is not there."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def _declared_folders(tool: Any) -> list[str]:
    return texts(
        [
            lookup(tool, "setuptools", "package-dir", ""),
            lookup(tool, "setuptools", "packages", "find", "where"),
            lookup(tool, "uv", "build-backend", "module-root"),
            lookup(tool, "pdm", "build", "package-dir"),
            lookup(tool, "maturin", "python-source"),
        ]
    )


def _declared_packages(tool: Any) -> list[str]:
    return texts(lookup(tool, "hatch", "build", "targets", "wheel", "packages"))


def _entries(folder: Path) -> list[Path]:
    if not os.access(folder, os.R_OK | os.X_OK) or not folder.is_dir():
        return []
    return sorted(folder.iterdir())


def _holds_code(path: Path) -> bool:
    if path.is_file():
        return path.suffix == ".py" and path.stem.isidentifier() and path.stem != "__init__"
    return path.name.isidentifier() and any(path.rglob("*.py"))
