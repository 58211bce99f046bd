"""Which files are sent with a job: first listing those around its code, then judging each."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterable, Set
from dataclasses import dataclass
from itertools import filterfalse, islice
from pathlib import Path

from packaging.utils import canonicalize_name

from airflow_provider_kinetic.core.config.data import Data, location_text
from airflow_provider_kinetic.core.payload.call.packing import Call, CommandCall
from airflow_provider_kinetic.core.payload.files.ignores import Ignores, kinetic_patterns
from airflow_provider_kinetic.core.payload.sources import Sources, zip_holding
from airflow_provider_kinetic.exceptions import PackagingError
from airflow_provider_kinetic.runtime.contract.left_behind import Reason
from airflow_provider_kinetic.runtime.contract.secrets import may_hold_credentials
from airflow_provider_kinetic.runtime.contract.skipped_files import IgnorePattern, is_skipped
from airflow_provider_kinetic.runtime.user.command import DEFAULT_OUTPUTS

MAX_SOURCE_BYTES = 100 * 2**20
# A folder with more files, at any depth, stays behind whole, so that a data set costs no time. One
# that has the job's code, or that a "!" line adds, may have ten times as many.
MAX_FILES = 10_000

_CONFIG_FOLDERS = ("conf", "config", "configs")
_PROJECT_MARKERS = ("pyproject.toml", "setup.py", "requirements.txt", ".git", ".kineticignore")
_IMPORTS_AIRFLOW = re.compile(rb"(?m)^[ \t]*(?:from|import) airflow\b")
_NOT_UTF_8 = re.compile("[\ud800-\udfff]")

# Files, empty folders and folders that were not looked into, with the reason if one stays behind.
_Found = dict[Path, Reason | None]


@dataclass(frozen=True)
class Selection:
    """A job's files, by their paths in its source folder."""

    # The files and empty folders that travel.
    sent: dict[str, Path]
    # What the job lacks, and why. A folder that was not looked into ends with a slash.
    left_behind: dict[str, Reason]
    # The patterns of each .kineticignore, by its folder, outermost first.
    ignores: dict[str, list[IgnorePattern]]


class Selector:
    """Sorts the files around a call's code into those that travel and those that stay behind.

    :param imported: The modules that the call imports.
    """

    def __init__(
        self, call: Call, sources: Sources, imported: Set[str], inputs: Iterable[Data]
    ) -> None:
        self._sources, self._imported = sources, imported
        bundle, work = sources.bundle, sources.work
        modules = {n: path for n in sources.reachable(imported) if (path := sources.file_of(n))}
        self._zips = set(filter(None, map(zip_holding, sources.bundle_roots)))
        self._needed = {*modules.values(), *sources.command.files, *self._zips}

        # The folders whose every file travels.
        programs = {script.parent for script in sources.command.scripts}
        programs |= {sources.locate(call.script_dir)} if call.script_dir else set()
        packages = {_top_folder(name, path) for name, path in modules.items()} - {bundle}
        self._own = {*programs, *packages, *sources.packages} - set(bundle.parents)
        if work.is_relative_to(bundle) or any((work / name).exists() for name in _PROJECT_MARKERS):
            self._own.add(work)
        self._general = _general_folders()
        self._own -= self._general

        files = (path for path in self._needed if not sources.is_unzipped(path))
        code = {bundle, work, *programs, *sources.packages, *files}
        self._used = {
            each for path in (*code, *sources.bundle_roots) for each in (path, *path.parents)
        }
        self._ignores = Ignores(sources, self._used)
        # Each of these is listed by itself, so it travels even from a folder that stays behind.
        self._starts = {bundle, work, *filterfalse(self._ignores.excludes, code)}

        texts = filter(None, (location_text(each.source) for each in inputs))
        paths = (os.path.expanduser(text.removeprefix("file://")) for text in texts)  # noqa: PTH111
        self._data = {sources.locate(work / path) for path in paths if "://" not in path}
        self._data -= self._used
        # What an earlier run on this machine left there is not sent, as the folder starts empty.
        self._outputs = None
        if isinstance(call, CommandCall) and call.outputs not in _CONFIG_FOLDERS:
            self._outputs = sources.locate(work / (call.outputs or DEFAULT_OUTPUTS))

    def select(self, installed: Set[str]) -> Selection:
        """Return the job's files. ``installed`` has the names of its requirements."""
        self._check_not_ignored(installed)
        found: _Found = {}
        for start in self._starts:
            found |= self._list(start, frozenset())
        other_dags = self._other_dags_folders(found)
        for path in filter(Path.is_file, [path for path in found if not found[path]]):
            found[path] = self._why_not(path, other_dags)
        self._apply_limit(found)

        sent, left, sources = {}, {}, self._sources
        for path, reason in sorted(found.items()):
            if reason is None:
                sent[sources.name_of(path)] = path
            else:
                left[sources.name_of(path) + "/" * os.path.isdir(path)] = reason  # noqa: PTH112
        work = Path(sources.working_dir)
        folders = sorted({work, *work.parents, *(p for name in sent for p in Path(name).parents)})
        patterns = {each.as_posix(): kinetic_patterns(sources.top / each) for each in folders}
        return Selection(sent, left, {folder: each for folder, each in patterns.items() if each})

    def _check_not_ignored(self, installed: Set[str]) -> None:
        """Refuse an ignore rule that hides a module which the job is certain to import."""
        for name in sorted(self._sources.reachable(self._imported, only_certain=True)):
            path, project = self._sources.file_of(name), canonicalize_name(name.partition(".")[0])
            rule = self._ignores.rule_for(path) if path else None
            if rule and rule.excludes and project not in installed:
                raise PackagingError(
                    f"The function needs the module {name}, which {rule} leaves behind; "
                    "remove that line, or add the module's package to the requirements."
                )

    def _list(self, path: Path, above: Set[Path]) -> _Found:
        """List a file or a folder. ``above`` has the real paths that show a loop of links."""
        if _NOT_UTF_8.search(str(path).removeprefix(str(self._sources.top))):  # No zip can name it.
            return {path: Reason.UNREADABLE}
        if not os.path.isdir(path):  # noqa: PTH112 - unlike Path's, these never raise
            is_seen = not _is_hidden(path) or self._ignores.names(path)
            return {path: None} if is_seen and os.path.isfile(path) else {}  # noqa: PTH113
        is_used, real = path in self._used, path.resolve()
        if real in above or (above and is_skipped(path)) or (path == self._outputs and not is_used):
            return {}
        rule = self._ignores.rule_for(path)
        is_ignored = rule and rule.excludes and rule.reason is Reason.IGNORED
        if is_ignored and not self._sources.work.is_relative_to(path):
            return {path: Reason.IGNORED}

        limit = MAX_FILES * (10 if is_used or self._ignores.adds(path) else 1)
        try:
            with os.scandir(path) as entries:
                children = [Path(entry) for entry in islice(entries, limit + 1)]
        except OSError:
            return {path: Reason.UNREADABLE}
        if len(children) > limit:
            return {path: Reason.CROWDED}
        found: _Found = {}
        is_project = self._is_in_project(path)
        for child in set(children) - self._starts:
            if is_project or self._is_wanted(child):
                found |= self._list(child, above | {real})
            elif not _is_hidden(child) and not is_skipped(child):
                found[child] = Reason.NO_PROJECT
            if len(found) > limit and not is_used:
                return {path: Reason.CROWDED}
        # Code may write to an empty folder without making it.
        return found if found or is_used else {path: None}

    def _is_in_project(self, folder: Path) -> bool:
        """Return False for a folder that may hold anything, as a script can be started anywhere."""
        if folder in self._general:
            return False
        projects = {self._sources.bundle, *self._own}
        return folder not in self._used or not projects.isdisjoint((folder, *folder.parents))

    def _is_wanted(self, path: Path) -> bool:
        """Return whether an entry of a folder that is no project has to do with the job."""
        if path in self._used or self._ignores.adds(path):
            return True
        if self._sources.bundle in path.parents:
            return path.name in _CONFIG_FOLDERS or _is_python(path)
        return path.name in _CONFIG_FOLDERS and path.parent not in self._general

    def _other_dags_folders(self, found: Iterable[Path]) -> set[Path]:
        """Return the largest folders that have a DAG file, and nothing that this job uses."""
        bundle, work = self._sources.bundle, self._sources.work
        others: set[Path] = set()
        for path in found:
            is_in_own_folder = work != bundle and work in path.parents
            if path.suffix == ".py" and bundle in path.parents and not is_in_own_folder:
                unused = [folder for folder in path.parents if folder not in self._used]
                if unused and unused[-1] not in others and _is_dag_file(path):
                    others.add(unused[-1])
        return others

    def _why_not(self, file: Path, other_dags: Set[Path]) -> Reason | None:
        """Return why a file stays behind, whatever its size and content."""
        if (rule := self._ignores.rule_for(file)) and rule.excludes:
            return rule.reason
        if not os.access(file, os.R_OK):
            return Reason.UNREADABLE
        if self._is_required(file):
            return None
        if not self._data.isdisjoint((file, *file.parents)):
            return Reason.DATA
        if self._ignores.adds(file):
            return None
        is_config = False
        for folder in file.parents:  # The nearest folder that is anyone's decides.
            if folder in self._own:
                return None
            if folder in other_dags:
                return Reason.ELSEWHERE
            if folder == self._sources.bundle or not self._is_in_project(folder):
                break
            is_config = is_config or folder.name in _CONFIG_FOLDERS
        return None if is_config else Reason.ELSEWHERE

    def _is_required(self, file: Path) -> bool:
        """Return whether a file travels from any folder, and the job is refused if it cannot."""
        return file.suffix == ".py" or file in self._needed or self._ignores.adds(file, itself=True)

    def _apply_limit(self, found: _Found) -> None:
        """Leave behind credentials, and what does not fit after the required and smaller files."""
        sizes = {path: path.stat().st_size for path in found if not found[path] and path.is_file()}
        required, room = set(filter(self._is_required, sizes)), MAX_SOURCE_BYTES
        for path in sorted(sizes, key=lambda path: (path not in required, sizes[path], path)):
            is_trusted = path in self._zips or self._ignores.names(path)
            if sizes[path] > room and path not in required:
                found[path] = Reason.OVER_LIMIT
            elif not is_trusted and may_hold_credentials(path):
                found[path] = Reason.CREDENTIALS
            else:
                room -= sizes[path]
        if room < 0:
            largest = sorted(required, key=sizes.__getitem__, reverse=True)[:5]
            names = (f"{self._sources.name_of(p)} ({sizes[p] // 1024} KiB)" for p in largest)
            raise PackagingError(
                f"The code in {self._sources.root} is over the limit of "
                f"{MAX_SOURCE_BYTES // 2**20} MiB, led by {', '.join(names)}; list what the job "
                "does not need in a .kineticignore file, and pass data as Data."
            )


def _general_folders() -> set[Path]:
    """Return the home and the temporary folder, and those above them."""
    # Unlike Path.home(), this does not raise for a user who has no home.
    paths = map(Path, (os.path.expanduser("~"), tempfile.gettempdir()))  # noqa: PTH111
    return {folder for path in map(Path.resolve, paths) for folder in (path, *path.parents)}


def _top_folder(module: str, file: Path) -> Path:
    """Return the folder of a module's top-level package or, if it is in none, its own."""
    depth = module.count(".") + (file.name == "__init__.py")
    return file.parents[max(depth - 1, 0)]


def _is_hidden(path: Path) -> bool:
    return path.suffix == ".pyc" or (path.name.startswith(".") and path.suffix != ".py")


def _is_python(path: Path) -> bool:
    return path.suffix == ".py" or os.access(path / "__init__.py", os.F_OK)


def _is_dag_file(path: Path) -> bool:
    """Return whether a Python file imports Airflow, and passes Airflow's own test for DAG files."""
    text = path.read_bytes().lower() if path.is_file() and os.access(path, os.R_OK) else b""
    return (b"dag" in text or b"asset" in text) and bool(_IMPORTS_AIRFLOW.search(text))
