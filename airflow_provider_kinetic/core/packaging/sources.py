"""Laying out the files that are shipped with a job, and tracing its modules' imports."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable, Sequence, Set
from pathlib import Path

from packaging.utils import canonicalize_name

from airflow_provider_kinetic.core.packaging import command_files, imports, outside_folder
from airflow_provider_kinetic.core.packaging.ignores import Ignores, kinetic_patterns
from airflow_provider_kinetic.core.packaging.module_files import ModuleFiles, zip_holding
from airflow_provider_kinetic.core.packaging.selection import (
    MAX_DATA_FILE_BYTES,
    Selection,
)
from airflow_provider_kinetic.exceptions import PackagingError
from airflow_provider_kinetic.runtime.contract.secrets import may_hold_credentials
from airflow_provider_kinetic.runtime.contract.skipped_files import IgnorePattern, is_skipped

MAX_SOURCE_BYTES = 100 * 2**20
# How many files a line in the log names.
_NAMES_LOGGED = 10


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
        # Lines for the task's log, which ``files`` adds.
        self.notes: list[str] = []
        self._airflowignore_syntax = airflowignore_syntax
        self._real_root = self.root.resolve()
        self._work = self._locate(working_dir or root)
        self._packages = [self._locate(path.absolute().parent) / path.name for path in packages]
        # DAG files often put their own folder on the path, and Airflow puts a zip there.
        added = [self.in_bundle(str(entry)) for entry in (dag_zip, *sys.path) if entry]
        self._bundle_roots = [self.root, *(self.root / name for name in added if name)]
        self._module_files = ModuleFiles()
        self._command = command_files.find(command, self._work, self.root)

        package_roots = [package.parent for package in self._packages]
        folders = [self.root, self._work, *package_roots, *self._command.folders]
        self._top = Path(os.path.commonpath([self._mirrored(folder) for folder in folders]))
        # Both are relative to the job's source folder.
        self.working_dir = self._name(self._work)
        first = [path.parent for path in self._packages if self._wins_over_bundle(path)]
        roots = [*first, *self._bundle_roots, *package_roots]
        self.import_roots = list(dict.fromkeys(map(self._name, roots)))

    def in_bundle(self, file: str) -> str | None:
        """Return a path relative to the bundle, or None if it is outside or in a skipped folder."""
        inner = _path_inside(self.root, Path(file))
        return None if inner is None or _has_skipped_part(self.root, inner) else inner.as_posix()

    def relative(self, file: str) -> str | None:
        """Return a path in the job's source folder, or None if it is in no shipped folder."""
        if name := self.in_bundle(file):
            return self._name(self.root / name)
        for package in self._packages:
            inner = _path_inside(package, Path(file))
            if inner is not None and not _has_skipped_part(package, inner):
                return self._name(package / inner)
        return None

    def files(self, imported: Set[str], installed: Set[str]) -> dict[str, Path]:
        """Return the files and empty folders to ship, by their paths in the job's source folder.

        ``imported`` has the call's modules, and ``installed`` the names of the job's requirements.
        """
        self.notes.clear()
        needed = [path for name in self.reachable(imported) if (path := self.file_of(name))]
        needed += self._command.files
        ignores = Ignores(self.root, self._airflowignore_syntax, needed)
        self._check_not_ignored(imported, installed, ignores)
        bundle = self._select_bundle(ignores, needed)
        packages = [self._select_package(package) for package in self._packages]
        selections = [bundle, *packages, *self._select_command_files()]
        shipped = self._by_name(path for each in selections for path in each.shipped)
        room = self._room_left(shipped)
        # The rest is optional, so that it never takes a job over the limit.
        large = self._by_name(path for each in packages for path in each.too_large)
        for name in sorted(large.keys() - shipped.keys(), key=lambda n: (_size(large[n]), n)):
            if _size(large[name]) <= room and not may_hold_credentials(large[name]):
                shipped[name] = large[name]
                room -= _size(large[name])
        if outside := self._select_working_dir():
            selections.append(outside)
            shipped = self._by_name(outside.shipped) | shipped
        # A zip cannot hold such a name.
        if misnamed := {name for name in shipped if _printable(name) != name}:
            self.notes.append(f"Not sent, as their names are not UTF-8: {self._listing(misnamed)}")
            shipped = {name: path for name, path in shipped.items() if name not in misnamed}
        self._note_held_back(selections, shipped)
        self._note_data_folders(selections, shipped)
        return shipped

    def ignore_patterns(self, shipped: Iterable[str]) -> dict[str, list[IgnorePattern]]:
        """Return the ``.kineticignore`` patterns of the job's folders, outermost first."""
        work = Path(self.working_dir)
        folders = {work, *work.parents, *(p for name in shipped for p in Path(name).parents)}
        found = {
            folder.as_posix(): kinetic_patterns(self._top / folder) for folder in sorted(folders)
        }
        return {folder: patterns for folder, patterns in found.items() if patterns}

    def file_of(self, module: str) -> Path | None:
        """Return a shipped module's source file, or None if it is absent or shadowed.

        For a module in a zip it is a temporary copy.
        """
        top = module.partition(".")[0]
        if top in sys.stdlib_module_names:
            return None
        loaded = getattr(sys.modules.get(top), "__file__", None)
        is_shadowed = loaded and self.relative(loaded) is None
        roots = [] if is_shadowed else self._bundle_roots
        # The worker may have an installed copy of a project's package, which the job has not.
        for package in self._packages:
            if package.stem == top:
                is_first = self._wins_over_bundle(package)
                roots = [package.parent] if is_first else [*roots, package.parent]
        if not is_shadowed:
            roots = [*roots, *self._command.import_roots]
        return self._module_files.find(module, roots)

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
        pending = [*modules, *self._command.modules]
        for script in self._command.python_files:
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
        rival = self._module_files.find(package.stem, self._bundle_roots)
        if rival is None or rival.is_relative_to(package):
            return False
        return not sys.path or self.in_bundle(sys.path[0] or ".") != "."

    def _locate(self, folder: Path) -> Path:
        """Return a folder's path under ``root`` if it is there, or else its real path."""
        inner = _path_inside(self.root, folder.absolute())
        return folder.resolve() if inner is None else self.root / inner

    def _mirrored(self, path: Path) -> Path:
        """Return the path that the job mirrors: ``root`` may be a link, as under git-sync."""
        if path.is_relative_to(self.root):
            return self._real_root / path.relative_to(self.root)
        return path

    def _name(self, path: Path) -> str:
        return self._mirrored(path).relative_to(self._top).as_posix()

    def _by_name(self, paths: Iterable[Path]) -> dict[str, Path]:
        return {self._name(path): path for path in paths}

    def _check_not_ignored(self, imported: Set[str], installed: Set[str], bundle: Ignores) -> None:
        """Refuse an ignore rule that hides a module which the job is certain to import."""
        for name in sorted(self.reachable(imported, only_certain=True)):
            path, project = self.file_of(name), canonicalize_name(name.partition(".")[0])
            if path is None or project in installed:
                continue
            is_in_package = any(path.is_relative_to(package) for package in self._packages)
            ignores = self._kineticignores(path) if is_in_package else bundle
            if rule := ignores.excluding_rule(path):
                raise PackagingError(
                    f"The function needs the module {name}, which {rule} leaves behind; "
                    "remove that line, or add the module's package to the requirements."
                )

    def _kineticignores(self, path: Path) -> Ignores:
        """Return the ``.kineticignore`` rules for a path, from its bundle's or project's root."""
        if self.root in path.parents:
            return Ignores(self.root, None, ())
        projects = (folder for folder in path.parents if (folder / "pyproject.toml").is_file())
        return Ignores(next(projects, self._top), None, ())

    def _select_bundle(self, ignores: Ignores, needed: list[Path]) -> Selection:
        used = [*needed, self._work, *self._bundle_roots]
        unrelated = outside_folder.unrelated_folders(self.root, used)
        if unrelated:
            self.notes.append(
                f"{self.root} is or holds a home folder, so only those of its folders are sent "
                "that the code imports or names. To send more, give the code a folder of its own."
            )
        selection = Selection(
            self.root, ignores, code_folders=self._command.script_folders, closed_folders=unrelated
        )
        selection.add_folder(self.root)
        selection.shipped += filter(None, map(zip_holding, self._bundle_roots))
        return selection

    def _select_package(self, package: Path) -> Selection:
        selection = Selection(package.parent, self._kineticignores(package))
        if selection.ignores.excluding_rule(package):
            return selection
        if package.is_dir():
            selection.add_folder(package, in_package=True)
        else:
            selection.add_file(package)
        return selection

    def _select_command_files(self) -> list[Selection]:
        selections = []
        for file in self._command.files:
            selection = Selection(file.parent, self._kineticignores(file))
            if rule := selection.ignores.excluding_rule(file):
                self.notes.append(f"Not sent, because of {rule}: {self._shown(self._name(file))}")
                continue
            selection.add_file(file)
            if not selection.shipped and not selection.private:
                self.notes.append(
                    f"Not sent, as it is hidden: {self._shown(self._name(file))}. If the job needs "
                    f"it, add the line !{file.name} to a .kineticignore file."
                )
            # A script from outside the bundle may import its neighbours.
            if file in self._command.python_files and self.root not in file.parents:
                selection.shipped += self._neighbours_imported(file, selection.ignores)
            selections.append(selection)
        return selections

    def _neighbours_imported(self, script: Path, ignores: Ignores) -> list[Path]:
        paths = filter(None, map(self.file_of, self.reachable(set())))
        return [p for p in paths if script.parent in p.parents and not ignores.excluding_rule(p)]

    def _select_working_dir(self) -> Selection | None:
        """Choose the working directory's files, unless they are the bundle's."""
        if self._work.is_relative_to(self.root):
            return None
        try:
            selection = outside_folder.select(self._work)
        except outside_folder.NotShipped as reason:
            self.notes.append(
                f"Of the working directory {self._work}, no file outside {self.root} is sent, as "
                f"{reason}. Pass what the job reads from there as Data."
            )
            return None
        # The bundle's own rules have decided about its files.
        for paths in (selection.shipped, selection.too_large, selection.private, selection.data):
            paths[:] = [path for path in paths if not path.is_relative_to(self._real_root)]
        return selection

    def _room_left(self, shipped: dict[str, Path]) -> int:
        """Return how many more bytes may be shipped, or raise if these files are too many."""
        sizes = {name: _size(path) for name, path in shipped.items()}
        if sum(sizes.values()) > MAX_SOURCE_BYTES:
            largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
            listing = ", ".join(f"{name} ({sizes[name] // 1024} KiB)" for name in largest)
            raise PackagingError(
                f"The code in {self.root} is over the limit of {MAX_SOURCE_BYTES // 2**20} MiB, "
                f"led by {listing}; list what the job does not need in a .kineticignore file, and "
                "pass data as Data."
            )
        return MAX_SOURCE_BYTES - sum(sizes.values())

    def _note_held_back(self, selections: list[Selection], shipped: dict[str, Path]) -> None:
        private = [path for each in selections for path in each.private]
        too_large = [path for each in selections for path in each.too_large]
        for paths, reason, remedy in (
            (private, "they may hold credentials", "pass a secret in env_vars"),
            (too_large, f"they are over {MAX_DATA_FILE_BYTES // 2**20} MiB", "pass it as Data"),
        ):
            if names := self._by_name(paths).keys() - shipped.keys():
                self.notes.append(
                    f"Files that are not sent, as {reason}: {self._listing(names)}. If the job "
                    f"needs one, {remedy}, or add the line !NAME to a .kineticignore file."
                )

    def _note_data_folders(self, selections: list[Selection], shipped: dict[str, Path]) -> None:
        """Name the working directory's folders in which a search for files would find too few."""
        left = {path for each in selections for path in each.data} - set(shipped.values())
        folders = {path.parent for path in left}
        below = [path.relative_to(self._work) for path in folders if self._work in path.parents]
        if names := {self._name(self._work / path.parts[0]) for path in below}:
            self.notes.append(
                f"Folders with data that is not sent with the code: {self._listing(names)}. A job "
                "gets one only as Data, or by the line !NAME/** in a .kineticignore file."
            )

    def _listing(self, names: Set[str]) -> str:
        shown = sorted(map(self._shown, names))
        if len(shown) > _NAMES_LOGGED:
            shown[_NAMES_LOGGED:] = [f"and {len(shown) - _NAMES_LOGGED} more"]
        return ", ".join(shown)

    def _shown(self, name: str) -> str:
        """Return a file's path from the working directory."""
        return _printable(os.path.relpath(self._top / name, self._top / self.working_dir))


def _printable(name: str) -> str:
    """Return a file's name with any bytes that are not UTF-8 as escapes."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _path_inside(folder: Path, path: Path) -> Path | None:
    """Return a path relative to a folder, or None if it is outside even with links resolved."""
    plain = Path(os.path.normpath(path))
    if plain.is_relative_to(folder):
        return plain.relative_to(folder)
    real, real_folder = path.resolve(), folder.resolve()
    return real.relative_to(real_folder) if real.is_relative_to(real_folder) else None


def _has_skipped_part(folder: Path, inner: Path) -> bool:
    return any(is_skipped(folder / part) for part in (inner, *inner.parents)[:-1])


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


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
