"""Hashing a job's files, and placing objects in a folder."""

from __future__ import annotations

import hashlib
from pathlib import Path

from airflow_provider_kinetic.exceptions import ConfigurationError


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def place_in(folder: Path, name: str) -> Path:
    """Return where an object belongs. Its name comes from a bucket, and may be anything."""
    parts = name.split("/")
    if ".." in parts or "\0" in name:
        raise ConfigurationError(f"The object {name!r} would land outside its folder; rename it.")
    return folder.joinpath(*parts)
