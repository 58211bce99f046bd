"""The parts of a key that come from the files that are sent with a job.

A module counts if the call may import it, and another file if the call may read it. Where the code
does not show which, all count: a needless miss is better than a wrong hit.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Set
from pathlib import Path, PurePosixPath

from airflow_provider_kinetic.core.cache.mentions import WORD, Mentions
from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.core.packaging import imports
from airflow_provider_kinetic.core.packaging.selection import MAX_DATA_FILE_BYTES, SETTINGS_SUFFIXES
from airflow_provider_kinetic.core.packaging.sources import Sources
from airflow_provider_kinetic.runtime.definitions.statements import Definition
from airflow_provider_kinetic.runtime.stores.local_files import digest_of

# Code that uses one of these names may run any module or program.
_RUNS_ANYTHING = {
    *("import_module", "__import__", "iter_modules", "walk_packages", "spec_from_file_location"),
    *("run_path", "run_module", "exec", "subprocess", "Popen", "check_call", "check_output"),
    *("system", "popen"),
}
# Code that uses one of these may read any file.
_READS_ANYTHING = {
    *("glob", "iglob", "rglob", "listdir", "iterdir", "scandir", "walk", "files"),
    *("__file__", "getcwd", "cwd"),
}
# Files that may name further files and modules.
_SETTINGS_SUFFIXES = (*SETTINGS_SUFFIXES, ".json")
# What these say is in the key as the job's requirements.
_REQUIREMENT_FILES = ("requirements.txt", "uv.lock")


class FileParts:
    """Collects a digest for each shipped file that a call may use.

    :param runs_program: Whether the job is a command that is not Python.
    :param rebuilt: The files of which the job runs only the parts that the call needs.
    """

    def __init__(
        self,
        sources: Sources,
        shipped: Mapping[str, Path],
        mentions: Mentions,
        *,
        runs_program: bool,
        rebuilt: Set[Path],
    ) -> None:
        self.parts: dict[str, str] = {}
        self._sources = sources
        self._left = {
            name: path
            for name, path in shipped.items()
            if path.is_file() and path.name not in _REQUIREMENT_FILES and path not in rebuilt
        }
        self._mentions = mentions
        self._runs_program = runs_program
        self._modules: set[str] = set()

    def add_reachable(self, modules: Set[str]) -> None:
        """Add the files that some modules and the mentions lead to, and those that they lead to."""
        self._modules |= modules
        while used := dict(self._used()):
            for name, path in sorted(used.items()):
                del self._left[name]
                self._add_module(name, path) if path.suffix == ".py" else self._add_file(name, path)

    def _used(self) -> Iterator[tuple[str, Path]]:
        mentions = self._mentions
        reached = self._sources.reachable(self._modules | mentions.dotted)
        imported = set(map(self._sources.file_of, reached))
        runs_anything = self._runs_program or bool(mentions.names & _RUNS_ANYTHING)
        reads_anything = mentions.has_working_dir or bool(mentions.names & _READS_ANYTHING)
        for name, path in self._left.items():
            if path.suffix != ".py":
                is_used = runs_anything or reads_anything or self._is_mentioned(name)
            elif path in imported or {path.stem, "py"} <= mentions.words:
                is_used = path in imported or not _needs_airflow(path)
            else:
                is_used = runs_anything and not _needs_airflow(path)
            if is_used:
                yield name, path

    def _is_mentioned(self, name: str) -> bool:
        """Return whether a string has a file's stem, its suffix or one of its folders."""
        path = PurePosixPath(name)
        working_dir = PurePosixPath(self._sources.working_dir).parts
        folders = [part for part in path.parent.parts if part not in working_dir]
        pieces = (WORD.findall(piece) for piece in (path.stem, path.suffix, *folders))
        return any(words and self._mentions.words.issuperset(words) for words in pieces)

    def _add_file(self, name: str, path: Path) -> None:
        self.parts[f"the file {name}"] = digest_of(path)
        if path.suffix in _SETTINGS_SUFFIXES and path.stat().st_size <= MAX_DATA_FILE_BYTES:
            for word in path.read_text(errors="replace").split():
                self._mentions.add_text(word)

    def _add_module(self, name: str, path: Path) -> None:
        """Add a part for each of a module's definitions, and one for the rest of it."""
        if (tree := imports.parse(path)) is None:  # It may be for a later Python than the worker's.
            self._runs_program = True
            self._add_file(name, path)
            return
        self._mentions.add_tree(tree)
        imported = {each.module for each in imports.of_file(path, "")}
        self._modules |= imported
        # A script imports its neighbours, though their folder is not on the worker's path.
        if any(path.with_name(f"{module}.py").exists() for module in imported):
            self._mentions.words.update(imported, ["py"])
        outline = []
        for node in tree.body:
            if isinstance(node, Definition):
                part = f"`{node.name}` in {name}"
                self.parts[part] = digest(self.parts.get(part), ast.dump(node))
            outline.append(node.name if isinstance(node, Definition) else ast.dump(node))
        self.parts[f"the module {name}"] = digest(*outline)


def _needs_airflow(path: Path) -> bool:
    """Return whether no job can import a file, as is so for a DAG file."""
    return any(
        each.certain and each.module.startswith("airflow.") for each in imports.of_file(path, "")
    )
