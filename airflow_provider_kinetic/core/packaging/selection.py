"""The rules for which files of a folder are shipped with a job."""

from __future__ import annotations

import math
import os
from collections.abc import Set
from dataclasses import dataclass, field
from pathlib import Path

from airflow_provider_kinetic.core.packaging.ignores import Ignores
from airflow_provider_kinetic.runtime.contract.secrets import may_hold_credentials
from airflow_provider_kinetic.runtime.contract.skipped_files import is_skipped

MAX_DATA_FILE_BYTES = 2**20

SHELL_SUFFIXES = (".sh", ".bash")
# Config files, which are shipped even from a folder without Python code.
SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".j2", ".jinja")
# JSON is as often data, so it counts as settings only under a folder with one of these names.
SETTINGS_FOLDERS = frozenset({"conf", "config", "configs"})
# What people put in an empty folder so that Git keeps it.
_FOLDER_KEEPERS = (".gitkeep", ".keep", ".gitignore")


class TooManyFiles(Exception):
    """Raised when a ``Selection`` has looked at more entries than it may."""


@dataclass
class Selection:
    """Sorts the files under ``root`` into those that are shipped and those that are held back."""

    root: Path
    ignores: Ignores
    # Folders whose small files are shipped although they hold no Python code.
    code_folders: Set[Path] = frozenset()
    # Folders that are not looked into.
    closed_folders: Set[Path] = frozenset()
    only_settings: bool = False
    max_entries: float = math.inf
    # Files and empty folders.
    shipped: list[Path] = field(default_factory=list)
    too_large: list[Path] = field(default_factory=list)
    private: list[Path] = field(default_factory=list)
    # Files that stay behind because they are in a folder without code.
    data: list[Path] = field(default_factory=list)
    _entries_seen: int = 0

    def add_folder(
        self, folder: Path, in_package: bool = False, ancestors: Set[Path] = frozenset()
    ) -> None:
        """Sort the files in a folder and below. ``ancestors`` breaks symlink loops."""
        real = folder.resolve()
        if real in ancestors or not os.access(folder, os.R_OK | os.X_OK):
            return
        entries = sorted(folder.iterdir())
        self._entries_seen += len(entries)
        if self._entries_seen > self.max_entries:
            raise TooManyFiles
        # Code may write to an empty folder without making it. Any other folder with nothing to
        # ship stays absent, so that reading it fails instead of finding no data.
        if ancestors and all(path.name in _FOLDER_KEEPERS for path in entries):
            self.shipped.append(folder)
        in_package = in_package or (bool(ancestors) and folder / "__init__.py" in entries)
        has_code = folder in self.code_folders or any(path.suffix == ".py" for path in entries)
        beside_code = (in_package or has_code) and not self.only_settings
        for path in entries:
            if (rule := self.ignores.last_match(path)) and rule.excludes:
                continue
            if path.is_dir():
                if path not in self.closed_folders and not is_skipped(path):
                    self.add_folder(path, in_package, ancestors | {real})
            elif not path.is_file() or not os.access(path, os.R_OK):
                continue
            elif rule and rule.forces_inclusion:
                self.add_file(path)
            elif beside_code or self._ships_from_anywhere(path):
                self._add_if_small(path)
            elif not _is_hidden(path):
                self.data.append(path)

    def add_file(self, path: Path) -> None:
        """Ship a file of any size. A private one needs an ignore file's ``!`` line to name it."""
        rule = self.ignores.last_match(path)
        is_named = rule is not None and rule.forces_inclusion and rule.names_one_file
        if not is_named and (_is_hidden(path) or may_hold_credentials(path)):
            self._hold_back(path)
        else:
            self.shipped.append(path)

    def _add_if_small(self, path: Path) -> None:
        if path.suffix == ".py" or path.stat().st_size <= MAX_DATA_FILE_BYTES:
            self.add_file(path)
        elif not _is_hidden(path):
            self.too_large.append(path)

    def _hold_back(self, path: Path) -> None:
        # Nobody needs to be told about .gitignore.
        if path.suffix != ".pyc" and may_hold_credentials(path):
            self.private.append(path)

    def _ships_from_anywhere(self, path: Path) -> bool:
        if path.suffix == ".json":
            folders = path.relative_to(self.root).parts[:-1]
            return not SETTINGS_FOLDERS.isdisjoint(folders)
        if path.suffix in SHELL_SUFFIXES:
            return not self.only_settings
        return path.suffix in SETTINGS_SUFFIXES


def _is_hidden(path: Path) -> bool:
    return path.suffix == ".pyc" or (path.name.startswith(".") and path.suffix != ".py")
