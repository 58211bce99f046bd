"""The rules of a bundle's ``.airflowignore`` and ``.kineticignore`` files."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from airflow_provider_kinetic.core import text_files
from airflow_provider_kinetic.exceptions import PackagingError


@dataclass(frozen=True)
class Rule:
    file: Path
    number: int
    line: str
    matches: Callable[[Path], bool]

    @property
    def excludes(self) -> bool:
        return not self.line.startswith("!")

    @property
    def insists(self) -> bool:
        """Say whether it asks for a file whatever its size and place."""
        return not self.excludes and self.file.name == ".kineticignore"

    @property
    def names_one_file(self) -> bool:
        return not re.search(r"[*?\[]", self.line.rpartition("/")[2])

    def __str__(self) -> str:
        return f"{self.file} line {self.number}"


class Ignores:
    """Airflow's file says what not to parse, so a line of it that hides a needed module is void."""

    def __init__(self, root: Path, airflow_syntax: str, needed: Collection[Path]) -> None:
        self._root = root
        self._airflow_syntax = airflow_syntax
        self._needed = {part for file in needed for part in self._chain(file)}
        self._rules: dict[Path, tuple[list[Rule], list[Rule]]] = {}

    def deciding(self, path: Path) -> Rule | None:
        """Return the last rule that matches; any of ``.kineticignore`` comes after Airflow's."""
        airflows, ours = self._in_force(path.parent)
        return next((rule for rule in reversed(airflows + ours) if rule.matches(path)), None)

    def hiding(self, file: Path) -> Rule | None:
        """Return the rule that leaves out a file or a folder above it."""
        rules = map(self.deciding, self._chain(file))
        return next((rule for rule in rules if rule and rule.excludes), None)

    def _chain(self, file: Path) -> list[Path]:
        return [p for p in (*reversed(file.parents), file) if self._root in p.parents]

    def _in_force(self, folder: Path) -> tuple[list[Rule], list[Rule]]:
        if folder not in self._rules:
            airflows, ours = ([], []) if folder == self._root else self._in_force(folder.parent)
            needed = [path for path in self._needed if folder in path.parents]
            added = [
                rule
                for rule in self._airflow_rules(folder / ".airflowignore")
                if not (rule.excludes and any(map(rule.matches, needed)))
            ]
            self._rules[folder] = airflows + added, [*ours, *_our_rules(folder / ".kineticignore")]
        return self._rules[folder]

    def _airflow_rules(self, file: Path) -> Iterator[Rule]:
        for number, line in _lines(file):
            if line := re.sub(r"\s*#.*", "", line):
                try:
                    if self._airflow_syntax == "regexp":
                        yield _regexp_rule(file, number, line, self._root)
                    else:
                        yield _glob_rule(file, number, line)
                except (re.error, ValueError):
                    continue  # Airflow reports it, and passes over it too.


def _our_rules(file: Path) -> Iterator[Rule]:
    for number, line in _lines(file):
        try:
            if pattern := re.sub(r"(^|\s)#.*", "", line).strip():
                yield _glob_rule(file, number, pattern)
        except (re.error, ValueError):
            raise PackagingError(
                f"{file} line {number}: {line[:100]!r} is no pattern; write it as for Git."
            ) from None


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    if not file.is_file():
        return
    try:
        text = text_files.decode(file.read_bytes(), file)
    except OSError as error:  # Going on would ship what it was written to keep back.
        raise PackagingError(f"{file} cannot be read ({error.strerror}); make it so.") from None
    for number, line in enumerate(text_files.lines(text), 1):
        yield number, line.replace("\xa0", " ")


def _glob_rule(file: Path, number: int, line: str) -> Rule:
    # Without its "!", as a spec of one negation matches nothing.
    pattern = line.removeprefix("!")
    stem = pattern.rstrip(" ").removesuffix("/")
    whole = GitIgnoreSpec.from_lines([pattern])
    last = GitIgnoreSpec.from_lines(["/" + pattern[stem.rfind("/") + 1 :]])
    depth = len(stem.strip("/").split("/")) if "/" in stem and "**" not in stem else None

    def matches(path: Path) -> bool:
        # A spec also matches all that is below a match, and Git asks of each entry by itself.
        inner, slash = path.relative_to(file.parent), "/" * path.is_dir()
        return (
            depth in (None, len(inner.parts))
            and last.match_file(inner.name + slash)
            and whole.match_file(inner.as_posix() + slash)
        )

    return Rule(file, number, line, matches)


def _regexp_rule(file: Path, number: int, line: str, root: Path) -> Rule:
    search = re.compile(line).search
    return Rule(file, number, f"({line})", lambda path: bool(search(str(path.relative_to(root)))))
