"""Where a job's code is on the worker and in the job, and what its modules import."""

from __future__ import annotations

import functools
import os
import shutil
import sys
import tempfile
import weakref
import zipfile
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

from airflow_provider_kinetic.core.payload import command_files, imports
from airflow_provider_kinetic.exceptions import KineticError, PackagingError
from airflow_provider_kinetic.runtime.contract.skipped_files import is_skipped


class Sources:
    """The files and modules that are shipped with a job: a DAG bundle's, and a project's.

    The job's source folder mirrors the nearest folder that contains them all and the working
    directory, so a relative path from one to another is the same there as here.

    :param root: The DAG bundle, or a script's folder.
    :param working_dir: The folder that the job's working directory mirrors. By default, ``root``.
    :param packages: A project's own top-level packages and modules, wherever they are.
    :param command: The words of the job's command, if it runs one.
    :param dag_zip: The zip that holds the DAG file, if there is one.
    """

    def __init__(
        self,
        root: Path,
        airflowignore_syntax: str = "glob",
        *,
        working_dir: Path | None = None,
        packages: Sequence[Path] = (),
        command: Sequence[str] = (),
        dag_zip: Path | None = None,
    ) -> None:
        self.root = root.absolute()
        self.airflowignore_syntax = airflowignore_syntax
        # All paths here start with this, as the root may be a link that git-sync moves.
        self.bundle = root.resolve()
        self.work = self.locate(working_dir or root)
        self.packages = [self.locate(path.absolute().parent) / path.name for path in packages]
        # DAG files often put their own folder on the path, and Airflow puts a zip there.
        added = [self.in_bundle(str(entry)) for entry in (dag_zip, *sys.path) if entry]
        self.bundle_roots = [self.bundle, *(self.bundle / name for name in added if name)]
        self._module_roots = list(map(self._unzipped, dict.fromkeys(self.bundle_roots)))
        self.command = command_files.find(command, self.work)

        folders = [path.parent for path in (*self.packages, *self.command.files)]
        self.top = Path(os.path.commonpath([self.bundle, self.work, *folders]))
        # Both are relative to the job's source folder.
        self.working_dir = self.name_of(self.work)
        first = [path.parent for path in self.packages if self._wins_over_bundle(path)]
        roots = [*first, *self.bundle_roots, *(path.parent for path in self.packages)]
        self.import_roots = list(dict.fromkeys(map(self.name_of, roots)))

    def locate(self, path: Path) -> Path:
        """Return a path in the bundle with the links in there kept, or any other's real path."""
        plain = Path(os.path.normpath(path.absolute()))
        for root in (self.root, self.bundle):
            if plain.is_relative_to(root):
                return self.bundle / plain.relative_to(root)
        return path.resolve()

    def name_of(self, path: Path) -> str:
        """Return the path in the job's source folder of one that ``locate`` has given."""
        return path.relative_to(self.top).as_posix()

    def in_bundle(self, file: str) -> str | None:
        """Return a path relative to the bundle, or None if it is outside or in a skipped folder."""
        inner = _path_inside(self.bundle, self.locate(Path(file)))
        return None if inner is None else inner.as_posix()

    def relative(self, file: str) -> str | None:
        """Return a path in the job's source folder, or None if it is in no shipped folder."""
        if name := self.in_bundle(file):
            return self.name_of(self.bundle / name)
        for package in self.packages:
            inner = _path_inside(package, Path(os.path.normpath(file)))
            if inner := inner or _path_inside(package.resolve(), Path(file).resolve()):
                return self.name_of(package / inner)
        return None

    def check_unmoved(self, since: float | None) -> None:
        """Raise if a link on the bundle's path has moved since a time, as git-sync's does."""
        for link in filter(Path.is_symlink, (self.root, *self.root.parents)):
            if since is not None and link.lstat().st_ctime > since:
                raise KineticError(
                    f"The link {link} moved after the DAG file was read, so the job could get code "
                    "of two versions; a retry takes the new one."
                )

    def file_of(self, module: str) -> Path | None:
        """Return a shipped module's source file, or None if it is absent or shadowed.

        For a module in a zip it is a temporary copy.
        """
        top = module.partition(".")[0]
        if top in sys.stdlib_module_names:
            return None
        loaded = getattr(sys.modules.get(top), "__file__", None)
        is_shadowed = loaded and self.relative(loaded) is None
        roots = [] if is_shadowed else self._module_roots
        # The worker may have an installed copy of a project's package, which the job has not.
        for package in self.packages:
            if package.stem == top:
                is_first = self._wins_over_bundle(package)
                roots = [package.parent] if is_first else [*roots, package.parent]
        if not is_shadowed:
            roots = [*roots, *self.command.import_roots]
        return _module_file(module, roots)

    def is_unzipped(self, file: Path) -> bool:
        """Return whether a file is such a copy."""
        return any(map(file.is_relative_to, set(self._module_roots) - set(self.bundle_roots)))

    def route_to_airflow(self, module: str, available: Set[str] = frozenset()) -> list[str]:
        """Return the chain of imports from ``module`` to Airflow, or an empty list.

        :param available: The parts of Airflow that do not count, as the job has stand-ins.
        """
        return self._route_to_airflow(module, set(available))

    def _route_to_airflow(self, module: str, visited: set[str]) -> list[str]:
        if imports.needs_airflow(module):
            return [] if module in visited else [module]
        for name in _with_parents(module):
            if name in visited:
                continue
            visited.add(name)
            for imported in self._imports_of(name, only_certain=True):
                if route := self._route_to_airflow(imported, visited):
                    return [name, *route]
        return []

    def reachable(self, modules: Set[str], only_certain: bool = False) -> set[str]:
        """Return ``modules`` and all that they import, following only shipped files.

        What the job's command imports is always among them.
        """
        reached: set[str] = set()
        pending = [*modules, *self.command.modules]
        for script in self.command.python_files:
            pending += _modules_imported(script, "", only_certain)
        while pending:
            for name in set(_with_parents(pending.pop())) - reached:
                reached.add(name)
                pending += self._imports_of(name, only_certain)
        return reached

    def _imports_of(self, module: str, only_certain: bool) -> list[str]:
        if (path := self.file_of(module)) is None:
            return []
        package = module if path.name == "__init__.py" else module.rpartition(".")[0]
        return _modules_imported(path, package, only_certain)

    def _wins_over_bundle(self, package: Path) -> bool:
        """Return whether the bundle has another module of a package's name, which must give way.

        A DAG file is often named like the project. Airflow puts its bundle last on the path, while
        Python puts a script's folder first.
        """
        rival = _module_file(package.stem, self._module_roots)
        if rival is None or rival.is_relative_to(package):
            return False
        return not sys.path or self.in_bundle(sys.path[0] or ".") != "."

    def _unzipped(self, root: Path) -> Path:
        """Return a folder, or for one in a zip a copy of its modules that lasts as this does."""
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


def zip_holding(path: Path) -> Path | None:
    """Return the zip that a path is or leads into, or None if it is an ordinary path."""
    existing = next(part for part in (path, *path.parents) if part.exists())
    return existing if existing.is_file() and zipfile.is_zipfile(existing) else None


def _module_file(module: str, roots: Iterable[Path]) -> Path | None:
    for root in roots:
        stem = root.joinpath(*module.split("."))
        for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
            if path.is_file():
                return path
    return None


def _path_inside(folder: Path, path: Path) -> Path | None:
    """Return a path relative to a folder, or None if it is outside or in a skipped folder."""
    if not path.is_relative_to(folder):
        return None
    inner = path.relative_to(folder)
    parts = (inner, *inner.parents)[:-1]
    return None if any(is_skipped(folder / part) for part in parts) else inner


def _modules_imported(path: Path, package: str, only_certain: bool) -> list[str]:
    parsed = _parsed_imports(path, package, path.stat().st_mtime_ns)
    return [item.module for item in parsed if item.certain or not only_certain]


@functools.lru_cache(maxsize=4096)
def _parsed_imports(path: Path, package: str, _mtime_ns: int) -> tuple[imports.Import, ...]:
    """Return a file's imports. The modification time is there only for the cache key."""
    return tuple(imports.of_file(path, package))


def _with_parents(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
