"""Choosing files from a folder that need not be a project's: a working directory, or a home.

A script may be kept and started anywhere, so this takes little, and never fails.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.core.packaging.ignores import Ignores
from airflow_provider_kinetic.core.packaging.selection import (
    SETTINGS_FOLDERS,
    Selection,
    TooManyFiles,
)
from airflow_provider_kinetic.exceptions import PackagingError
from airflow_provider_kinetic.runtime.contract.skipped_files import is_skipped

MAX_ENTRIES = 10_000
MAX_BYTES = 10 * 2**20

_PROJECT_MARKERS = ("pyproject.toml", "setup.py", "requirements.txt", ".git", ".kineticignore")
# The first part of a quoted path or module name, as in "conf/a.yaml" or f"{HERE}/conf".
_QUOTED_NAME = re.compile(r"""["'](?:\./|\{[^{}]*\}/)?([^"'/.\n]+)(?=["'/.])""")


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


def unrelated_folders(bundle: Path, needed: Iterable[Path]) -> set[Path]:
    """Return the folders of a bundle that have nothing to do with the job.

    There are some only if the bundle is a home or above one, as for ``~/train.py``. A
    ``.kineticignore`` file there shows that the user has chosen what to send.
    """
    if not _contains_home(bundle.resolve()) or (bundle / ".kineticignore").is_file():
        return set()
    names = set(SETTINGS_FOLDERS)
    for script in bundle.glob("*.py"):
        with suppress(OSError):
            names.update(_QUOTED_NAME.findall(script.read_text(errors="replace")))
    used = {folder for path in needed for folder in (path, *path.parents)}
    return {
        folder
        for folder in bundle.glob("*/")
        if folder.name not in names
        and folder not in used
        and not is_skipped(folder)
        and not os.access(folder / "__init__.py", os.F_OK)
    }


def _contains_home(folder: Path) -> bool:
    # Unlike Path.home(), this does not raise for a user who has no home.
    return Path(os.path.expanduser("~")).resolve().is_relative_to(folder)  # noqa: PTH111


def _is_general(folder: Path) -> bool:
    """Return whether a folder is a home, a temporary or a top-level folder, or contains one."""
    if _contains_home(folder) or Path(tempfile.gettempdir()).resolve().is_relative_to(folder):
        return True
    return len(folder.parts) <= 2 and not _is_project(folder)  # /etc, but not a container's /app.


def _is_project(folder: Path) -> bool:
    return any(os.access(folder / marker, os.F_OK) for marker in _PROJECT_MARKERS)
