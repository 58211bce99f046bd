"""Choosing files from a working directory that is outside the script's own folder.

A script may be started anywhere, so this takes little, and never fails.
"""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from airflow_provider_kinetic.core.packaging.ignores import Ignores
from airflow_provider_kinetic.core.packaging.selection import Selection, TooManyFiles
from airflow_provider_kinetic.exceptions import PackagingError

MAX_ENTRIES = 10_000
MAX_BYTES = 10 * 2**20

_PROJECT_MARKERS = ("pyproject.toml", "setup.py", "requirements.txt", ".git", ".kineticignore")


class NotShipped(Exception):
    """Raised, with the reason, if nothing is shipped from a working directory."""


def select(folder: Path) -> Selection:
    """Return a project's files by the usual rules, and only the settings of any other folder."""
    if _is_general(folder):
        raise NotShipped("it is not one project's folder")
    try:
        selection = Selection(
            folder,
            Ignores(folder, None, ()),
            code_folders={folder},
            only_settings=not _is_project(folder),
            max_entries=MAX_ENTRIES,
        )
        selection.add_folder(folder)
        size = sum(path.stat().st_size for path in selection.shipped)
    except TooManyFiles:
        raise NotShipped(f"it has over {MAX_ENTRIES:,} entries that are not ignored") from None
    except (OSError, PackagingError) as error:
        raise NotShipped(f"it cannot be read ({error})") from None
    if size > MAX_BYTES:
        raise NotShipped(f"its code and settings are over {MAX_BYTES // 2**20} MiB")
    return selection


def _is_general(folder: Path) -> bool:
    """Return whether a folder is a home, a temporary or a top-level folder, or contains one."""
    # Unlike Path.home(), this does not raise for a user who has no home.
    general = (os.path.expanduser("~"), tempfile.gettempdir())  # noqa: PTH111
    if any(Path(path).resolve().is_relative_to(folder) for path in general):
        return True
    return len(folder.parts) <= 2 and not _is_project(folder)  # /etc, but not a container's /app.


def _is_project(folder: Path) -> bool:
    return any(os.access(folder / marker, os.F_OK) for marker in _PROJECT_MARKERS)
