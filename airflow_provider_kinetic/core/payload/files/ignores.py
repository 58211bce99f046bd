"""Parsing and applying ``.airflowignore`` and ``.kineticignore`` files."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from airflow_provider_kinetic.core import text_files
from airflow_provider_kinetic.core.payload.sources import Sources
from airflow_provider_kinetic.exceptions import PackagingError
from airflow_provider_kinetic.runtime.contract.left_behind import Reason
from airflow_provider_kinetic.runtime.contract.skipped_files import IgnorePattern

_MAX_FILE_BYTES = 2**20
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
    def reason(self) -> Reason:
        return Reason.IGNORED if self.file.name == ".kineticignore" else Reason.AIRFLOW_IGNORED

    def __str__(self) -> str:
        return f"{self.file} line {self.number}"


class Ignores:
    """The ignore rules for a job's files, from the root of their project if they are in one.

    ``.airflowignore`` only lists what Airflow should not parse. So it has no say about a project's
    packages, and any of its rules that would exclude a ``used`` file or folder is dropped.
    """

    def __init__(self, sources: Sources, used: Set[Path]) -> None:
        self._sources, self._used = sources, used
        above = (sources.top, *sources.top.parents)
        self._root = next((each for each in above if (each / "pyproject.toml").exists()), above[0])
        # Each is asked several times for each file.
        self.rule_for = functools.cache(self._rule_for)
        self._rules_in = functools.cache(self._read_rules)

    def excludes(self, path: Path) -> bool:
        return (rule := self.rule_for(path)) is not None and rule.excludes

    def adds(self, path: Path, itself: bool = False) -> bool:
        """Return whether a ``!`` line of a ``.kineticignore`` sends a path or its folder."""
        rule = self.rule_for(path)
        if rule is None or rule.excludes or rule.reason is not Reason.IGNORED:
            return False
        return not itself or rule.matches(path)

    def names(self, file: Path) -> bool:
        """Return whether a ``!`` line sends a file by its name, with no wildcard in that."""
        rule = self.rule_for(file) if self.adds(file, itself=True) else None
        return rule is not None and not re.search(r"[*?\[]", rule.line.rpartition("/")[2])

    def _rule_for(self, path: Path) -> Rule | None:
        """Return the rule that decides: as in Git, that of an excluded folder, or else the last."""
        if self._root not in path.parents:
            return None
        outer = self.rule_for(path.parent)
        if outer and outer.excludes:
            return outer
        rules = reversed(self._rules_in(path.parent))
        return next((rule for rule in rules if rule.matches(path)), outer)

    def _read_rules(self, folder: Path) -> list[Rule]:
        """Return the rules that apply in a folder. Those of ``.kineticignore`` files come last."""
        outer = [] if folder == self._root else self._rules_in(folder.parent)
        kinetic = [rule for rule in outer if rule.reason is Reason.IGNORED]
        kinetic += _kinetic_rules(folder / ".kineticignore")
        is_in_package = any(map(folder.is_relative_to, self._sources.packages))
        if is_in_package or not folder.is_relative_to(self._sources.bundle):
            return kinetic
        airflow = [rule for rule in outer if rule.reason is Reason.AIRFLOW_IGNORED]
        for rule in self._airflow_rules(folder / ".airflowignore"):
            used = (path for path in self._used if folder in path.parents)
            if not (rule.excludes and any(map(rule.matches, used))):
                airflow.append(rule)
        return airflow + kinetic

    def _airflow_rules(self, file: Path) -> Iterator[Rule]:
        for number, line in _numbered_lines(file):
            if line := re.sub(r"\s*#.*", "", line):
                try:
                    if self._sources.airflowignore_syntax == "regexp":
                        yield _regexp_rule(file, number, line, self._sources.bundle)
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
    if not os.path.isfile(file):  # noqa: PTH113 - unlike Path's, it never raises
        return
    try:
        with file.open("rb") as opened:
            data = opened.read(_MAX_FILE_BYTES + 1)
    except OSError as error:  # Skipping the file would ship what it excludes.
        raise PackagingError(f"{file} cannot be read ({error.strerror}); make it so.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise PackagingError(f"{file} is over 1 MiB; list folders and patterns, not each file.")
    for number, line in enumerate(text_files.lines(text_files.decode(data)), 1):
        if "\ufffd" in line.partition("#")[0]:  # The pattern would match nothing.
            raise PackagingError(f"{file} line {number} is not UTF-8; save the file as UTF-8.")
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
