"""Parsing and applying a DAG bundle's ``.airflowignore`` and ``.kineticignore`` files."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from airflow_provider_kinetic.core import text_files
from airflow_provider_kinetic.exceptions import PackagingError
from airflow_provider_kinetic.runtime.contract.skipped_files import IgnorePattern

_MATCHES_NOTHING = "(?!)"


@dataclass(frozen=True)
class Rule:
    """One pattern of an ignore file, with its line number."""

    file: Path
    number: int
    line: str
    matches: Callable[[Path], bool]

    @property
    def excludes(self) -> bool:
        return not self.line.startswith("!")

    @property
    def forces_inclusion(self) -> bool:
        """Whether this is a ``!`` rule that ships a file whatever its size and folder."""
        return not self.excludes and self.file.name == ".kineticignore"

    @property
    def names_one_file(self) -> bool:
        """Whether the pattern's last component has no wildcard."""
        return not re.search(r"[*?\[]", self.line.rpartition("/")[2])

    def __str__(self) -> str:
        return f"{self.file} line {self.number}"


class Ignores:
    """The ignore rules of a DAG bundle, read folder by folder.

    ``.airflowignore`` only lists what Airflow should not parse, so any of its rules that would
    exclude a ``needed`` file is dropped. With no ``airflow_syntax`` it is not read at all.
    """

    def __init__(self, root: Path, airflow_syntax: str | None, needed: Collection[Path]) -> None:
        self._root = root
        self._airflow_syntax = airflow_syntax
        self._needed = {part for file in needed for part in self._lineage(file)}
        self._rules: dict[Path, tuple[list[Rule], list[Rule]]] = {}

    def last_match(self, path: Path) -> Rule | None:
        """Return the last rule that matches. ``.kineticignore`` overrides ``.airflowignore``."""
        airflow, kinetic = self._rules_in(path.parent)
        return next((rule for rule in reversed(airflow + kinetic) if rule.matches(path)), None)

    def excluding_rule(self, file: Path) -> Rule | None:
        """Return the rule that excludes a file or one of its parent folders, if any."""
        rules = map(self.last_match, self._lineage(file))
        return next((rule for rule in rules if rule and rule.excludes), None)

    def _lineage(self, file: Path) -> list[Path]:
        """Return the folders between the root and ``file``, outermost first, then ``file``."""
        return [p for p in (*reversed(file.parents), file) if self._root in p.parents]

    def _rules_in(self, folder: Path) -> tuple[list[Rule], list[Rule]]:
        """Return the ``.airflowignore`` and ``.kineticignore`` rules that apply in a folder."""
        if folder not in self._rules:
            airflow, kinetic = ([], []) if folder == self._root else self._rules_in(folder.parent)
            needed = [path for path in self._needed if folder in path.parents]
            added = [
                rule
                for rule in self._airflow_rules(folder / ".airflowignore")
                if not (rule.excludes and any(map(rule.matches, needed)))
            ]
            kinetic = [*kinetic, *_kinetic_rules(folder / ".kineticignore")]
            self._rules[folder] = airflow + added, kinetic
        return self._rules[folder]

    def _airflow_rules(self, file: Path) -> Iterator[Rule]:
        if self._airflow_syntax is None:
            return
        for number, line in _numbered_lines(file):
            if line := re.sub(r"\s*#.*", "", line):
                try:
                    if self._airflow_syntax == "regexp":
                        yield _regexp_rule(file, number, line, self._root)
                    else:
                        yield _glob_rule(file, number, line)
                except (re.error, ValueError):
                    continue  # Airflow reports an invalid pattern, and skips it too.


def kinetic_patterns(folder: Path) -> list[IgnorePattern]:
    """Return the patterns of a folder's own ``.kineticignore``, if it has one."""
    return [_compile(rule.line) for rule in _kinetic_rules(folder / ".kineticignore")]


def _kinetic_rules(file: Path) -> Iterator[Rule]:
    for number, line in _numbered_lines(file):
        try:
            if pattern := re.sub(r"(^|\s)#.*", "", line).strip():
                yield _glob_rule(file, number, pattern)
        except (re.error, ValueError):
            raise PackagingError(
                f"{file} line {number}: {line[:100]!r} is no pattern; write it as for Git."
            ) from None


def _numbered_lines(file: Path) -> Iterator[tuple[int, str]]:
    if not file.is_file():
        return
    try:
        text = text_files.decode(file.read_bytes())
    except OSError as error:  # Skipping the file would ship what it excludes.
        raise PackagingError(f"{file} cannot be read ({error.strerror}); make it so.") from None
    for number, line in enumerate(text_files.lines(text), 1):
        yield number, line.replace("\xa0", " ")


def _glob_rule(file: Path, number: int, line: str) -> Rule:
    return Rule(file, number, line, functools.partial(_compile(line).matches, folder=file.parent))


def _compile(line: str) -> IgnorePattern:
    pattern = line.removeprefix("!")
    stem = pattern.rstrip(" ").removesuffix("/")
    return IgnorePattern(
        excludes=pattern == line,
        path_regex=_regex_of(pattern),
        name_regex=_regex_of("/" + pattern[stem.rfind("/") + 1 :]),
        depth=len(stem.strip("/").split("/")) if "/" in stem and "**" not in stem else None,
    )


def _regex_of(pattern: str) -> str:
    for compiled in GitIgnoreSpec.from_lines([pattern]).patterns:
        if regex := getattr(compiled, "regex", None):
            return str(regex.pattern)
    return _MATCHES_NOTHING


def _regexp_rule(file: Path, number: int, line: str, root: Path) -> Rule:
    search = re.compile(line).search
    return Rule(file, number, f"({line})", lambda path: bool(search(str(path.relative_to(root)))))
