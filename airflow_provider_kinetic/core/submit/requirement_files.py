"""Parsing and checking a requirements.txt, a pyproject.toml or a list of requirements.

The parser is our own because pip and uv expose none, and the libraries that do either drop
options and constraints or reject encodings and continuation lines that users' files have.
"""

from __future__ import annotations

import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from airflow_provider_kinetic.core import text_files
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.install.installer import HASH, INDEX_OPTIONS
from airflow_provider_kinetic.runtime.process.masking import Masker, url_credentials

MAX_FILE_BYTES = 1024 * 1024

_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
# The space between two options on one line.
_NEXT_OPTION = re.compile(r" (?=--[a-z]|-[rcife] )")
_ALIASES = {"-r": "--requirement", "-c": "--constraint", "-i": "--index-url", "-f": "--find-links"}
# An included file is read here. An included URL is left to the installer.
_INCLUDE_OPTIONS = ("--requirement", "--constraint")
_RESOLVER_OPTIONS = ("--pre", "--no-binary", "--only-binary", "--prefer-binary", "--require-hashes")
_REMOTE_URL = re.compile(r"(git\+)?(https?|ssh)://\S+")

# A line's location, such as "requirements.txt line 3", and its text.
_Entry = tuple[str, str]


@dataclass
class RequirementLines:
    """Lines for the installer, without comments and with included files expanded."""

    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)


def project_name(line: str) -> str:
    """Return a requirement's normalised package name, or an empty string for a bare URL."""
    match = None if _REMOTE_URL.match(line) else re.match(r"[\w.-]+", line)
    return canonicalize_name(match.group()) if match else ""


def read_file(path: Path) -> RequirementLines:
    """Parse a requirements file, or the ``[project] dependencies`` of a ``.toml`` file."""
    lines = RequirementLines()
    entries = _toml_entries(path) if path.suffix.lower() == ".toml" else _file_entries(path)
    _add(lines, entries, path.parent, (path.resolve(),))
    return lines


def read_list(entries: Iterable[str], base: Path) -> RequirementLines:
    """Parse the list given as ``requirements=``. Relative paths in it start at ``base``."""
    lines = RequirementLines()
    _add(lines, _logical_lines("\n".join(entries), "requirements="), base, ())
    return lines


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigurationError(
            f"The requirements file {path} cannot be read ({error.strerror}); correct the path, "
            "or give package names as a list."
        ) from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigurationError(f"{path} is over 1 MiB; give a file that lists requirements.")
    return text_files.decode(data)


def _file_entries(path: Path) -> Iterable[_Entry]:
    return _logical_lines(_read_text(path), str(path))


def _toml_entries(path: Path) -> Iterable[_Entry]:
    try:
        document = tomllib.loads(_read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(f"{path} is not valid TOML ({error}); correct it.") from None
    project = document.get("project", {})
    dependencies = project.get("dependencies") if isinstance(project, dict) else False
    if dependencies is None:
        poetry = document.get("tool", {}).get("poetry", {})
        if "dependencies" not in project.get("dynamic", ()) and "dependencies" not in poetry:
            return []
    if not isinstance(dependencies, list) or not all(isinstance(d, str) for d in dependencies):
        raise ConfigurationError(
            f"{path} has no plain list of [project] dependencies; add one, or put a "
            "requirements.txt beside it."
        )
    uv_sources = document.get("tool", {}).get("uv", {}).get("sources", {})
    if names := set(map(project_name, dependencies)) & set(map(project_name, uv_sources)):
        raise ConfigurationError(
            f"{path} takes {min(names)} from [tool.uv.sources], which a job does not read; write "
            f"it as '{min(names)} @ URL', or put a requirements.txt beside it."
        )
    return [(str(path), line) for line in dependencies]


def _logical_lines(text: str, origin: str) -> Iterator[_Entry]:
    """Drop comments, join continuation lines, and split a line that has several options."""
    pending: list[str] = []
    for number, physical in enumerate([*text_files.lines(text), ""], 1):
        line = re.sub(r"(^| )#.*", "", " ".join(physical.split()))
        pending.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if whole := " ".join(" ".join(pending).split()):
                for part in _NEXT_OPTION.split(whole) if whole.startswith("-") else [whole]:
                    yield f"{origin} line {number - len(pending) + 1}", part
            pending.clear()


def _add(
    lines: RequirementLines,
    entries: Iterable[_Entry],
    base: Path,
    include_chain: tuple[Path, ...],
    as_constraints: bool = False,
) -> None:
    """Check each entry and add it to ``lines``, following ``-r`` and ``-c`` into other files."""
    for where, line in entries:
        if not (option := _OPTION.fullmatch(line)):
            _check_requirement(where, line)
            (lines.constraints if as_constraints else lines.requirements).append(line)
            continue
        name, value = _ALIASES.get(option[1], option[1]), option[2].strip("\"'")
        if name in _INCLUDE_OPTIONS and "://" not in value:
            path = (base / value.replace("\\", "/")).resolve()
            if path in include_chain:
                raise _line_error(where, line, "includes a file that includes it; remove the line")
            constrains = as_constraints or name == "--constraint"
            _add(lines, _file_entries(path), path.parent, (*include_chain, path), constrains)
        elif name in (*INDEX_OPTIONS, *_INCLUDE_OPTIONS, *_RESOLVER_OPTIONS):
            if name == "--find-links" and "://" not in value and "$" not in value:
                value = (base / value).absolute().as_uri()
            lines.options.append(f"{name} {value}".strip())
        else:
            raise _line_error(where, line, "cannot be used in a job; name a package on an index")


def _check_requirement(where: str, line: str) -> None:
    if _REMOTE_URL.match(line):
        return
    try:
        requirement = Requirement(HASH.sub("", line))
    except InvalidRequirement:
        problem = "is not a requirement; write it like 'numpy' or 'numpy==2.3.0'"
        if line.startswith((".", "/", "~")):
            problem = "is a path, which a job cannot install; put the code beside the DAG file"
        raise _line_error(where, line, problem) from None
    if requirement.name.endswith((".whl", ".tar.gz", ".zip")):
        raise _line_error(where, line, "is a file, which a job cannot install; put it on an index")
    if requirement.name.endswith((".txt", ".toml")):
        raise _line_error(where, line, "names a file; pass it as a string, or write '-r' before it")


def _line_error(where: str, line: str, problem: str) -> ConfigurationError:
    masked = Masker(url_credentials([line]))(line)[:100]
    return ConfigurationError(f"{where}: {masked!r} {problem}.")
