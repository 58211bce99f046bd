"""Reading requirements as people write and save them."""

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
from airflow_provider_kinetic.runtime.install.installer import HASH
from airflow_provider_kinetic.runtime.process.masking import Masker, url_credentials

MAX_FILE_BYTES = 1024 * 1024

_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
_NEXT_OPTION = re.compile(r" (?=--[a-z]|-[rcife] )")
_LONG_NAMES = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-i": "--index-url",
    "-f": "--find-links",
    "-e": "--editable",
}
_INSTALLER_OPTIONS = frozenset(
    {
        *("--index-url", "--extra-index-url", "--no-index", "--find-links", "--pre"),
        *("--requirement", "--constraint"),  # Of a URL; a file is folded in.
        *("--no-binary", "--only-binary", "--prefer-binary", "--trusted-host", "--require-hashes"),
    }
)
_REMOTE_URL = re.compile(r"(git\+)?(https?|ssh)://\S+")


@dataclass
class RequirementLines:
    """Lines for the installer, with comments dropped and every included file folded in."""

    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)


def project_name(line: str) -> str:
    """Return the normalised name that a requirement asks for; a bare URL has none."""
    match = None if _REMOTE_URL.match(line) else re.match(r"[\w.-]+", line)
    return canonicalize_name(match.group()) if match else ""


def read_file(path: Path) -> RequirementLines:
    lines = RequirementLines()
    if path.suffix.lower() == ".toml":
        _add(lines, ((str(path), line) for line in _dependencies(path)), path.parent)
    else:
        _add(
            lines, _logical_lines(_text(path), str(path)), path.parent, including=(path.resolve(),)
        )
    return lines


def read_list(entries: Iterable[str], base: Path) -> RequirementLines:
    lines = RequirementLines()
    _add(lines, _logical_lines("\n".join(entries), "requirements="), base)
    return lines


def _text(path: Path) -> str:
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
    return text_files.decode(data, path)


def _dependencies(path: Path) -> list[str]:
    try:
        document = tomllib.loads(_text(path))
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(f"{path} is not valid TOML ({error}); correct it.") from None
    project = document.get("project", {})
    listed = project.get("dependencies") if isinstance(project, dict) else False
    if listed is None:
        poetry = document.get("tool", {}).get("poetry", {})
        if "dependencies" not in project.get("dynamic", ()) and "dependencies" not in poetry:
            return []
    if not isinstance(listed, list) or not all(isinstance(line, str) for line in listed):
        raise ConfigurationError(
            f"{path} has no plain list of [project] dependencies; add one, or put a "
            "requirements.txt beside it."
        )
    redirected = document.get("tool", {}).get("uv", {}).get("sources", {})
    for name in set(map(project_name, listed)) & set(map(project_name, redirected)):
        raise ConfigurationError(
            f"{path} takes {name} from [tool.uv.sources], which a job does not read; write it as "
            f"'{name} @ URL', or put a requirements.txt beside it."
        )
    return listed


def _logical_lines(text: str, origin: str) -> Iterator[tuple[str, str]]:
    joined, first = "", 0
    for number, physical in enumerate([*text_files.lines(text), ""], 1):
        line = re.sub(r"(^| )#.*", "", " ".join(physical.split()))
        first = first if joined else number
        joined += line.removesuffix("\\") + " "
        if not line.endswith("\\"):
            if joined.strip():
                whole = " ".join(joined.split())
                for part in _NEXT_OPTION.split(whole) if whole.startswith("-") else [whole]:
                    yield f"{origin} line {first}", part
            joined = ""


def _add(
    lines: RequirementLines,
    entries: Iterable[tuple[str, str]],
    base: Path,
    *,
    including: tuple[Path, ...] = (),
    constraining: bool = False,
) -> None:
    for where, line in entries:
        if not (option := _OPTION.fullmatch(line)):
            _check_requirement(where, line)
            (lines.constraints if constraining else lines.requirements).append(line)
            continue
        name, value = _LONG_NAMES.get(option[1], option[1]), option[2].strip("\"'")
        if name in ("--requirement", "--constraint") and "://" not in value:
            path = (base / value.replace("\\", "/")).resolve()
            if path in including:
                raise _refusal(where, line, "includes a file that includes it; remove the line")
            _add(
                lines,
                _logical_lines(_text(path), str(path)),
                path.parent,
                including=(*including, path),
                constraining=constraining or name == "--constraint",
            )
        elif name in _INSTALLER_OPTIONS:
            if name == "--find-links" and "://" not in value and "$" not in value:
                value = (base / value).absolute().as_uri()
            lines.options.append(f"{name} {value}".strip())
        else:
            raise _refusal(where, line, "cannot be used in a job; name a package on an index")


def _check_requirement(where: str, line: str) -> None:
    if _REMOTE_URL.match(line):
        return
    try:
        requirement = Requirement(HASH.sub("", line))
    except InvalidRequirement:
        problem = "is not a requirement; write it like 'numpy' or 'numpy==2.3.0'"
        if line.startswith((".", "/", "~")):
            problem = "is a path, which a job cannot install; put the code beside the DAG file"
        raise _refusal(where, line, problem) from None
    if requirement.name.endswith((".whl", ".tar.gz", ".zip")):
        raise _refusal(where, line, "is a file, which a job cannot install; put it on an index")
    if requirement.name.endswith((".txt", ".toml")):
        raise _refusal(where, line, "names a file; pass it as a string, or write '-r' before it")


def _refusal(where: str, line: str, problem: str) -> ConfigurationError:
    shown = Masker(url_credentials([line]))(line)[:100]
    return ConfigurationError(f"{where}: {shown!r} {problem}.")
