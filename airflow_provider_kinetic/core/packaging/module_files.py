"""Finding a module's source file in folders and zips, without importing it."""

from __future__ import annotations

import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Iterable
from pathlib import Path

from airflow_provider_kinetic.exceptions import PackagingError


def zip_holding(path: Path) -> Path | None:
    """Return the zip that a path is or leads into, or None if it is an ordinary path."""
    existing = next(part for part in (path, *path.parents) if part.exists())
    return existing if existing.is_file() and zipfile.is_zipfile(existing) else None


class ModuleFiles:
    """Finds source files. Those of a zip are copies, which last as long as this object."""

    def __init__(self) -> None:
        self._folders: dict[Path, Path] = {}

    def find(self, module: str, roots: Iterable[Path]) -> Path | None:
        """Return the module's file under the first root that has it."""
        for root in roots:
            if root not in self._folders:
                self._folders[root] = self._as_folder(root)
            stem = self._folders[root].joinpath(*module.split("."))
            for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
                if path.is_file():
                    return path
        return None

    def _as_folder(self, root: Path) -> Path:
        if (file := zip_holding(root)) is None:
            return root
        copy = tempfile.mkdtemp(prefix="kinetic-zip-")
        weakref.finalize(self, shutil.rmtree, copy, ignore_errors=True)
        try:
            with zipfile.ZipFile(file) as archive:
                archive.extractall(copy, [n for n in archive.namelist() if n.endswith(".py")])
        except (zipfile.BadZipFile, RuntimeError) as error:
            raise PackagingError(f"{file} cannot be read ({error}); make the zip again.") from None
        return copy / root.relative_to(file)
