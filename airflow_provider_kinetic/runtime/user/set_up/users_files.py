"""Tells the user's own code from that of libraries."""

from __future__ import annotations

import functools
from pathlib import Path

from airflow_provider_kinetic.runtime.definitions.rebuilt_module import REBUILT


def is_users(filename: str, source: Path) -> bool:
    """Return whether code is from the folder that was sent, or from a DAG file or a script."""
    rebuilt = (module.source.filename for module in list(REBUILT.values()))
    return filename.startswith(_prefixes(source)) or filename in rebuilt


@functools.cache
def _prefixes(source: Path) -> tuple[str, str]:
    return f"{source}/", f"{source.resolve()}/"
