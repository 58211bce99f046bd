"""Choosing the DAG bundle's files to ship with a job, and tracing its modules' imports."""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Iterator, Sequence, Set
from pathlib import Path

from packaging.utils import canonicalize_name

from airflow_provider_kinetic.core.config.env_vars import matches_any
from airflow_provider_kinetic.core.packaging import imports
from airflow_provider_kinetic.core.packaging.ignores import Ignores
from airflow_provider_kinetic.exceptions import PackagingError

MAX_SOURCE_BYTES = 100 * 2**20
MAX_DATA_FILE_BYTES = 2**20

# Config files, which are shipped even from a folder without Python code.
_SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin", ".j2", ".jinja")
_SKIPPED_FOLDERS = (".*", "__pycache__", "node_modules", "site-packages", "*.egg-info")
# Entries that mark a folder as a virtual environment or a cache.
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
# Names and contents of files that may hold credentials, and so are not shipped by default.
_PRIVATE_FILES = (
    *(".*", "*.env", "*.pem", "*.key", "*.p12", "*.pfx", "*.keytab", "id_rsa*", "id_ed25519*"),
    *("*credential*", "*secret*", "*password*", "token", "token.*", "kaggle.json", "*kubeconfig*"),
    *("airflow.cfg", "airflow.db*", "*.pyc"),
)
_PRIVATE_CONTENT = re.compile(rb'PRIVATE KEY-----|"refresh_token"|://[^/\s:@]*:[^/\s@]+@')


class Sources:
    """The files and modules that are shipped with a job: a DAG bundle's, and a project's.

    :param working_dir: The folder that the job's working directory mirrors. By default, ``root``.
    :param packages: A project's own top-level packages and modules, wherever they are.
    :param command: The words of the job's command, if it runs one.
    """

    def __init__(
        self,
        root: Path,
        airflowignore_syntax: str = "glob",
        *,
        working_dir: Path | None = None,
        packages: Sequence[Path] = (),
        command: Sequence[str] = (),
    ) -> None:
        self.root = root.absolute()
        # The job's working directory, relative to its source folder.
        self.working_dir = self.relative(str(working_dir or root)) or "."
        # Lines for the task's log, which ``files`` adds.
        self.notes: list[str] = []
        self._packages = packages
        self._command = command
        self._airflowignore_syntax = airflowignore_syntax
        # DAG files often put their own folder on the path.
        added = [self.relative(entry) for entry in sys.path if entry]
        self.import_roots = list(dict.fromkeys([".", *filter(None, added)]))

    def relative(self, file: str) -> str | None:
        """Return a path relative to the bundle, or None if it is outside or in a skipped folder."""
        for path, root in ((Path(file), self.root), (Path(file).resolve(), self.root.resolve())):
            path = Path(os.path.normpath(path))
            if path.is_relative_to(root):
                inner = path.relative_to(root)
                skipped = any(_is_skipped(root / part) for part in (inner, *inner.parents)[:-1])
                return None if skipped else inner.as_posix()
        return None

    def files(self, imported: Set[str], installed: Set[str]) -> dict[str, Path]:
        """Return the files to ship, by relative path.

        ``imported`` has the call's modules, and ``installed`` the names of the job's requirements.
        """
        needed = [path for name in self.reachable(imported) if (path := self.file_of(name))]
        ignores = Ignores(self.root, self._airflowignore_syntax, needed)
        for name in sorted(self.reachable(imported, only_certain=True)):
            path, project = self.file_of(name), canonicalize_name(name.partition(".")[0])
            if path and project not in installed and (rule := ignores.excluding_rule(path)):
                raise PackagingError(
                    f"The function needs the module {name}, which {rule} leaves behind; "
                    "remove that line, or add the module's package to the requirements."
                )
        walked = _walk(self.root, ignores)
        shipped = {path.relative_to(self.root).as_posix(): path for path in walked}
        shipped |= {name: self.root / name for name in self.import_roots if name.endswith(".zip")}
        sizes = {name: path.stat().st_size for name, path in shipped.items()}
        if sum(sizes.values()) > MAX_SOURCE_BYTES:
            largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:5]
            listing = ", ".join(f"{name} ({sizes[name] // 1024} KiB)" for name in largest)
            raise PackagingError(
                f"The code in {self.root} is over the limit of {MAX_SOURCE_BYTES // 2**20} MiB, "
                f"led by {listing}; list what the job does not need in a .kineticignore file, and "
                "pass data as Data."
            )
        return shipped

    def file_of(self, module: str) -> Path | None:
        """Return a bundle module's source file, or None if it is absent or shadowed."""
        top = module.partition(".")[0]
        loaded = getattr(sys.modules.get(top), "__file__", None)
        if top in sys.stdlib_module_names or (loaded and self.relative(loaded) is None):
            return None
        for root in self.import_roots:
            stem = self.root.joinpath(root, *module.split("."))
            for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
                if path.is_file():
                    return path
        return None

    def route_to_airflow(self, module: str, visited: set[str] | None = None) -> list[str]:
        """Return the chain of imports from ``module`` to Airflow, or an empty list."""
        if imports.needs_airflow(module):
            return [module]
        visited = set() if visited is None else visited
        for name in _with_parents(module):
            if name in visited:
                continue
            visited.add(name)
            for imported in self._imports_of(name, only_certain=True):
                if route := self.route_to_airflow(imported, visited):
                    return [name, *route]
        return []

    def reachable(self, modules: Set[str], only_certain: bool = False) -> set[str]:
        """Return ``modules`` and all that they import, following only the bundle's files."""
        reached: set[str] = set()
        pending = list(modules)
        while pending:
            for name in set(_with_parents(pending.pop())) - reached:
                reached.add(name)
                pending += self._imports_of(name, only_certain)
        return reached

    def _imports_of(self, module: str, only_certain: bool) -> list[str]:
        if (path := self.file_of(module)) is None:
            return []
        package = module if path.name == "__init__.py" else module.rpartition(".")[0]
        parsed = _parsed_imports(path, package, path.stat().st_mtime_ns)
        return [item.module for item in parsed if item.certain or not only_certain]


def _walk(
    folder: Path, ignores: Ignores, in_package: bool = False, ancestors: Set[Path] = frozenset()
) -> Iterator[Path]:
    """Yield the files to ship from a folder and below. ``ancestors`` breaks symlink loops."""
    real = folder.resolve()
    if real in ancestors or not os.access(folder, os.R_OK | os.X_OK):
        return
    entries = sorted(folder.iterdir())
    in_package = in_package or (bool(ancestors) and folder / "__init__.py" in entries)
    beside_code = in_package or any(path.suffix == ".py" for path in entries)
    for path in entries:
        if (rule := ignores.last_match(path)) and rule.excludes:
            continue
        if path.is_dir():
            if not _is_skipped(path):
                yield from _walk(path, ignores, in_package, ancestors | {real})
        elif not path.is_file() or not os.access(path, os.R_OK):
            continue
        elif rule and rule.forces_inclusion:
            if rule.names_one_file or not _is_private(path):
                yield path
        elif (beside_code or path.suffix in _SETTINGS_SUFFIXES) and _ships_by_default(path):
            yield path


@functools.lru_cache(maxsize=4096)
def _parsed_imports(path: Path, package: str, _mtime_ns: int) -> tuple[imports.Import, ...]:
    """Return a file's imports. The modification time is there only for the cache key."""
    return tuple(imports.of_file(path, package))


def _with_parents(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _is_skipped(folder: Path) -> bool:
    return matches_any(folder.name, _SKIPPED_FOLDERS) or any(
        os.access(folder / marker, os.F_OK) for marker in _ENVIRONMENT_MARKERS
    )


def _ships_by_default(path: Path) -> bool:
    is_small = path.suffix == ".py" or path.stat().st_size <= MAX_DATA_FILE_BYTES
    return is_small and not _is_private(path)


def _is_private(path: Path) -> bool:
    """Return whether a file other than Python source may hold credentials."""
    if path.suffix == ".py":
        return False
    with path.open("rb") as file:
        head = file.read(MAX_DATA_FILE_BYTES)
    return matches_any(path.name.lower(), _PRIVATE_FILES) or bool(_PRIVATE_CONTENT.search(head))
