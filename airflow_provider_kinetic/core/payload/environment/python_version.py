"""Choosing a job's Python from its option, its projects' ``requires-python`` and its image."""

from __future__ import annotations

import datetime
import re
from collections.abc import Mapping
from pathlib import Path

from packaging.specifiers import SpecifierSet

from airflow_provider_kinetic.core import text_files
from airflow_provider_kinetic.core.images.choice import PYTHON, python_in_name
from airflow_provider_kinetic.core.payload.environment import project_layout
from airflow_provider_kinetic.exceptions import ConfigurationError

_OLDEST_MINOR = 11
# A line such as "3.13.1", ">=3.13", "python3.13" or "cpython-3.13.1-linux-x86_64-gnu".
_PIN = re.compile(r"^[^#\d\r\n]*3\.?(\d+)", re.MULTILINE)


def allowed(specifier: SpecifierSet) -> dict[str, str]:
    """Return the supported minor versions that a specifier admits, each with a release of it."""
    found = {}
    for minor in range(_OLDEST_MINOR, _newest_minor() + 4):
        if releases := list(specifier.filter(f"3.{minor}.{patch}" for patch in range(40))):
            found[f"3.{minor}"] = releases[-1]
    return found


def choose(asked: str | None, required: Mapping[Path, SpecifierSet], image: str | None) -> str:
    """Return the job's Python: the one asked for, the worker's, or one that the projects allow.

    :param required: The ``requires-python`` of each file that has one.
    :param image: The job's image, if the user chose it.
    """
    preferred = [asked] if asked else [PYTHON, *map(_pinned, required), *allowed(SpecifierSet())]
    named = python_in_name(image or "")
    if named and required and not asked:
        preferred.insert(0, named)
    candidates = [version for version in preferred if version]
    for file, specifier in required.items():
        admitted = allowed(specifier)
        candidates = [version for version in candidates if version in admitted]
        if not candidates:
            problem = f"the task has python={asked!r}" if asked else "a job needs 3.11 or newer"
            if admitted and not asked:
                problem = "the job's other projects rule that out"
            raise ConfigurationError(
                f"{file} requires Python {specifier} and {problem}; change one of them."
            )
    return candidates[0]


def check_image(python: str, image: str | None) -> None:
    """Raise if it is known already that the job's image, or the default one, lacks its Python."""
    if python == PYTHON:
        return
    named = python_in_name(image or "")
    if named and named != python:
        raise ConfigurationError(
            f"The job needs Python {python} and the image {image} has {named}; choose an image "
            f"with Python {python}, or change python= or requires-python."
        )
    if not image and int(python.partition(".")[2]) > _newest_minor():
        raise ConfigurationError(
            f"Python {python} is not released, so there is no default image for it; choose 3."
            f"{_newest_minor()} or older, or give container_image."
        )


def _newest_minor() -> int:
    """Return the newest minor version there can be. One comes each October, 3.14 in 2025."""
    today = datetime.date.today()
    return today.year - 2011 if today.month >= 10 else today.year - 2012


def _pinned(file: Path) -> str | None:
    """Return the first minor version in the nearest .python-version, as uv reads it."""
    pins = (folder / ".python-version" for folder in project_layout.folders_above(file.parent))
    if not (pin := next(filter(Path.is_file, pins), None)):
        return None
    with pin.open("rb") as opened:
        match = _PIN.search(text_files.decode(opened.read(4096)))
    return f"3.{match[1]}" if match else None
