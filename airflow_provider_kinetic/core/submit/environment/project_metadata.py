"""Metadata for the projects that are sent as source, as their code often asks for its version."""

from __future__ import annotations

import importlib.metadata
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from airflow_provider_kinetic.core.submit.environment.projects import Project

# A folder in the job's source, and on its import path.
FOLDER = ".kinetic-metadata"


@contextmanager
def files(projects: Sequence[Project]) -> Iterator[dict[str, Path]]:
    """Yield a temporary METADATA file for each project, by its path in the job's source."""
    with tempfile.TemporaryDirectory() as folder:
        found = {}
        for number, project in enumerate(projects):
            if project.name and project.packages:
                text = (
                    f"Metadata-Version: 2.1\nName: {project.name}\nVersion: {_version(project)}\n"
                )
                (file := Path(folder, str(number))).write_text(text, encoding="utf-8")
                found[f"{FOLDER}/{project.name.replace('-', '_')}.dist-info/METADATA"] = file
        yield found


def _version(project: Project) -> str:
    """Return the project's version. One that only a build works out is the worker's, if any."""
    try:
        return str(project.get("project", "version") or importlib.metadata.version(project.name))
    except importlib.metadata.PackageNotFoundError:
        return "0+unknown"
