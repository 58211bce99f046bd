"""Parsing and checking a requirements.txt or a list of requirements.

The parser is our own because pip and uv expose none, and the libraries that do either drop
options and constraints or reject encodings and continuation lines that users' files have.
"""

from __future__ import annotations

import os
import re
import tomllib
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from airflow_provider_kinetic.core import text_files
from airflow_provider_kinetic.core.payload.environment import project_layout
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.install.installer import HASH, INDEX_OPTIONS
from airflow_provider_kinetic.runtime.process.masking import mask_urls

MAX_FILE_BYTES = 1024 * 1024

_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
# The space between two options on one line.
_NEXT_OPTION = re.compile(r" (?=--[a-z]|-[rcife] )")
_ALIASES = {"-r": "--requirement", "-c": "--constraint", "-i": "--index-url", "-f": "--find-links"}
# An included file is read here. An included URL is left to the installer.
_INCLUDE_OPTIONS = ("--requirement", "--constraint")
_RESOLVER_OPTIONS = ("--pre", "--no-binary", "--only-binary", "--prefer-binary", "--require-hashes")
_REMOTE_URL = re.compile(r"(git\+)?(https?|ssh)://\S+")
# A folder with optional extras and a marker, such as "-e .[gpu]" or "./libs/core".
_FOLDER = re.compile(r"(?:(?:-e|--editable)[ =]?|(?=[./]))([^;[]+?)(?:\[(.*)\])?(?: ?; ?(.*))?")
# Other tools' files, by the pattern of their names.
_FOREIGN_FILES = {
    r"poetry\.lock": "Poetry",
    r".*\.ya?ml|conda-.*\.lock|pixi\.(toml|lock)": "conda",
    r"Pipfile(\.lock)?": "Pipenv",
    r"pdm\.lock": "PDM",
    r"pylock\.(.*\.)?toml": "PEP 751",
}
_EXPORT_COMMANDS = {
    "Poetry": "poetry export --output requirements.txt",
    "conda": "conda run --name NAME pip list --format=freeze > requirements.txt",
    "Pipenv": "pipenv requirements > requirements.txt",
    "PDM": "pdm export --output requirements.txt",
    "PEP 751": "uv export --output-file requirements.txt",
}

# A line's location, such as "requirements.txt line 3", and its text.
_Entry = tuple[str, str]


@dataclass(frozen=True)
class ProjectLine:
    """A line such as ``-e .``, which names a project on this machine."""

    file: Path
    extras: list[str]
    marker: str


@dataclass
class RequirementLines:
    """Lines for the installer, without comments and with included files expanded."""

    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    projects: list[ProjectLine] = field(default_factory=list)


def project_name(line: str) -> str:
    """Return a requirement's normalised package name, or an empty string for a bare URL."""
    match = None if _REMOTE_URL.match(line) else re.match(r"[\w.-]+", line)
    return canonicalize_name(match.group()) if match else ""


def is_airflow(line: str) -> bool:
    name = project_name(line)
    return name.startswith("apache-airflow") or name == "airflow-provider-kinetic"


def is_file(path: Path) -> bool:
    """Return whether there is a file at a path, which may lead into a zip."""
    return _on_disk_or_in_zip(path).is_file()


def _on_disk_or_in_zip(path: Path) -> Path | zipfile.Path:
    for parent in path.parents:
        if parent.suffix == ".zip" and zipfile.is_zipfile(parent):
            member = zipfile.Path(parent, path.relative_to(parent).as_posix())
            return member if member.exists() else path
    return path


def read_file(path: Path) -> RequirementLines:
    """Parse a requirements file."""
    lines = RequirementLines()
    _add(lines, _file_entries(path), path.parent, (path.resolve(),))
    return lines


def read_list(entries: Iterable[str], base: Path) -> RequirementLines:
    """Parse the list given as ``requirements=``. Relative paths in it start at ``base``."""
    lines = RequirementLines()
    _add(lines, logical_lines("\n".join(entries), "requirements="), base, ())
    return lines


def read_toml(path: Path, limit: int = MAX_FILE_BYTES) -> dict[str, Any]:
    try:
        return tomllib.loads("\n".join(text_files.lines(_read_text(path, limit))))
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(f"{path} is not valid TOML ({error}); correct it.") from None


def needs_export(path: Path, tool: str) -> ConfigurationError:
    """Return the error for a file that lists requirements in another tool's format."""
    return ConfigurationError(
        f"{path} is in {tool}'s format, which a job cannot install from; run "
        f"'{_EXPORT_COMMANDS[tool]}' and use that file."
    )


def _read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    for pattern, tool in _FOREIGN_FILES.items():
        if re.fullmatch(pattern, path.name):
            raise needs_export(path, tool)
    try:
        with _on_disk_or_in_zip(path).open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ConfigurationError(
            f"The requirements file {path} cannot be read ({error.strerror}); correct the path, "
            "or give package names as a list."
        ) from None
    if len(data) > limit:
        raise ConfigurationError(
            f"{path} is over {limit // 2**20} MiB; give a file that lists requirements."
        )
    return text_files.decode(data)


def _file_entries(path: Path) -> Iterable[_Entry]:
    return logical_lines(_read_text(path), str(path))


def logical_lines(text: str, origin: str) -> Iterator[_Entry]:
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
        if not as_constraints and (project := _project_line(line, base)):
            lines.projects.append(project)
            continue
        if not (option := _OPTION.fullmatch(line)):
            check_requirement(where, line)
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
        elif name in ("-e", "--editable") and not _REMOTE_URL.match(value):
            problem = "cannot be used in a job, as that folder has no pyproject.toml; add one"
            raise _line_error(where, line, problem)
        else:
            raise _line_error(where, line, "cannot be used in a job; name a package on an index")


def _project_line(line: str, base: Path) -> ProjectLine | None:
    """Return the project that a line names, if it is the path of a folder with a pyproject.toml."""
    if not (match := _FOLDER.fullmatch(line)):
        return None
    # An export's paths start at the project's root, wherever the file is then put.
    for start in (base, project_layout.nearest_root(base)):
        file = start / match[1].strip("\"' ").removeprefix("file:") / "pyproject.toml"
        if os.path.isfile(file):  # noqa: PTH113 (Path raises for a name that is too long.)
            return ProjectLine(file, re.findall(r"[\w.-]+", match[2] or ""), match[3] or "")
    return None


def check_requirement(where: str, line: str, *, needs_name: bool = False) -> None:
    """Raise unless a line is a requirement or, without ``needs_name``, a URL."""
    if _REMOTE_URL.match(line) and not needs_name:
        return
    try:
        requirement = Requirement(line if needs_name else HASH.sub("", line))
    except InvalidRequirement:
        problem = "is not a requirement; write it like 'numpy' or 'numpy==2.3.0'"
        if line.startswith((".", "/", "~")):
            problem = "is a path with no pyproject.toml; add one, or put the code beside the DAG"
        raise _line_error(where, line, problem) from None
    if requirement.name.endswith((".whl", ".tar.gz", ".zip")):
        raise _line_error(where, line, "is a file, which a job cannot install; put it on an index")
    if requirement.name.endswith((".txt", ".toml", ".lock", ".yml", ".yaml")):
        raise _line_error(where, line, "names a file; pass it as a string, or write '-r' before it")


def _line_error(where: str, line: str, problem: str) -> ConfigurationError:
    masked = mask_urls(line)[:100]
    return ConfigurationError(f"{where}: {masked!r} {problem}.")
