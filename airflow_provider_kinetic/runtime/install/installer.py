"""Running uv or pip, and saying in one sentence why an install failed."""

from __future__ import annotations

import dataclasses
import os
import re
import shutil
import ssl
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.exceptions import EnvironmentSetupError
from airflow_provider_kinetic.runtime.process.supervisor import Exit, Supervisor

HASH = re.compile(r" --hash[= ]\S+")
_PASSING_TROUBLE = re.compile(
    r"failed to (fetch|download(?! and build))|error sending request|timed out|no space left"
    r"|after connection broken",
    re.IGNORECASE,
)
_NO_RETRY_HELPS = re.compile(
    r"no solution found|failed to (build|parse)|hash mismatch|no matching distribution"
    r"|ResolutionImpossible|no module named pip",
    re.IGNORECASE,
)
# So that a setting works whichever installer the image has.
_SAME_SETTINGS = (
    ("UV_DEFAULT_INDEX", "PIP_INDEX_URL"),
    ("UV_INDEX_URL", "PIP_INDEX_URL"),
    ("UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL"),
    ("UV_INSECURE_HOST", "PIP_TRUSTED_HOST"),
)
_INDEX_OPTIONS = (
    "--index-url",
    "--extra-index-url",
    "--no-index",
    "--find-links",
    "--trusted-host",
)
# uv passes over these in a file, and takes them as arguments.
_UV_ARGUMENTS = {"--trusted-host": "--allow-insecure-host", "--pre": "--prerelease=allow"}
_PIP_FILES = ("/etc/pip.conf", "/etc/xdg/pip/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")


def find_uv() -> str | None:
    with suppress(ImportError, FileNotFoundError):
        from uv import find_uv_bin

        return find_uv_bin()
    return shutil.which("uv")


@dataclass(frozen=True)
class InstallSpec:
    requirements: Sequence[str]
    constraints: Sequence[str]
    # What the user should change if they cannot be installed.
    origin: str

    def from_same_index(self, requirement: str, origin: str) -> InstallSpec:
        options = [line for line in self.requirements if line.startswith(_INDEX_OPTIONS)]
        return InstallSpec([*options, requirement], [], origin)


class Installer:
    def __init__(self, supervisor: Supervisor, env: Mapping[str, str], workspace: Path) -> None:
        self.supervisor = supervisor
        self.uv = find_uv()
        self.env = {**env, "UV_NO_WRAP": "1", "UV_PYTHON_DOWNLOADS": "never"}
        self.env |= {"PIP_ROOT_USER_ACTION": "ignore", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        self.env |= {"PIP_PROGRESS_BAR": "off"}
        for pair in _SAME_SETTINGS:
            if value := env.get(pair[0]) or env.get(pair[1]):
                self.env = dict.fromkeys(pair, value) | self.env
        # uv would trust only its own list of authorities.
        if authorities := env.get("PIP_CERT") or ssl.get_default_verify_paths().cafile:
            self.env.setdefault("SSL_CERT_FILE", authorities)
        self._workspace = workspace
        self._has_tried_for_uv = False

    @property
    def sources(self) -> list[str]:
        """Return as options those of pip's settings that uv has no twin for."""
        no_index = self.env.get("PIP_NO_INDEX", "").lower() in ("1", "true", "yes", "on")
        given = "" if "UV_FIND_LINKS" in self.env else self.env.get("PIP_FIND_LINKS", "")
        # uv fails on a missing folder, which pip passes over.
        links = [link for link in given.split() if "://" in link or Path(link).exists()]
        return ["--no-index"] * no_index + [f"--find-links={link}" for link in links]

    def install_here(self, spec: InstallSpec, *options: str | Path) -> None:
        """Install for this Python, in a container whose system packages are ours to change."""
        self.env["PIP_BREAK_SYSTEM_PACKAGES"] = self.env["UV_BREAK_SYSTEM_PACKAGES"] = "1"
        if not self.uv and not self._has_tried_for_uv:
            self._has_tried_for_uv = True
            self._fetch_uv(spec)
        own = ["--no-cache", "--python", sys.executable] if self.uv else ["--no-cache-dir"]
        self.install(spec, *options, *own)

    def _fetch_uv(self, spec: InstallSpec) -> None:
        log, folder = self.supervisor.log.info, self._workspace / "uv"
        settings = (*_PIP_FILES, f"{sys.prefix}/pip.conf", self.env.get("PIP_CONFIG_FILE", "/"))
        if any(Path(os.path.expanduser(name)).is_file() for name in settings):  # noqa: PTH111
            log("Installing with pip, as uv would not read the image's pip.conf")
            return
        try:
            uv = spec.from_same_index("uv", spec.origin)
            self.install_here(uv, "--quiet", "--only-binary=uv", "--retries=1", "--target", folder)
        except EnvironmentSetupError:
            log("Installing with pip, as uv cannot be had from the index")
        self.uv = shutil.which("uv", path=folder / "bin")

    def install(
        self, spec: InstallSpec, *options: str | Path, pass_fds: Sequence[int] = ()
    ) -> None:
        listed, limits = self._workspace / "requirements.txt", self._workspace / "constraints.txt"
        program = [self.uv, "pip"] if self.uv else [sys.executable, "-m", "pip"]
        lines, arguments = _for_uv(spec.requirements) if self.uv else (spec.requirements, [])
        if not self.uv and (steps := _apart_from_hashes(spec)):
            for step in steps:
                self.install(step, *options, pass_fds=pass_fds)
            return
        if "PIP_EXTRA_INDEX_URL" in self.env or any("--extra-index-url" in t for t in lines):
            # As pip does, for which such files are written. uv would stop at the first index.
            self.env.setdefault("UV_INDEX_STRATEGY", "unsafe-best-match")
        options = (*arguments, *options)
        try:
            listed.write_text("\n".join(lines), encoding="utf-8")
            limits.write_text("\n".join(spec.constraints), encoding="utf-8")
            constrained = ("-c", limits) if spec.constraints else ()
            command = [*program, "install", *self.sources, *options, "-r", listed, *constrained]
            self.run(command, spec, pass_fds)
        finally:  # They may hold an index's password.
            listed.unlink(missing_ok=True)
            limits.unlink(missing_ok=True)

    def run(
        self, command: Sequence[str | Path], spec: InstallSpec, pass_fds: Sequence[int] = ()
    ) -> None:
        # From the root directory, uv finds no project whose settings it would take on.
        ended = self.supervisor.run(command, self.env, cwd=Path("/"), pass_fds=pass_fds)
        if ended.code:
            raise _error(ended, spec.origin)


def _for_uv(requirements: Sequence[str]) -> tuple[Sequence[str], list[str]]:
    lines, arguments = [], []
    for line in requirements:
        name, *value = line.split(" ", 1)
        if name in _UV_ARGUMENTS:
            arguments.append("=".join([_UV_ARGUMENTS[name], *value]))
        # It checks every hash that is given anyway, and the lines that we add have none.
        elif name not in ("--require-hashes", "--prefer-binary"):
            lines.append(line)
    return lines, list(dict.fromkeys(arguments))


def _apart_from_hashes(spec: InstallSpec) -> list[InstallSpec]:
    """pip wants a hash on every line or on none, so it checks those with one first."""
    listed = spec.requirements
    hashed = [line for line in listed if line.startswith("-") or " --hash" in line]
    if len(hashed) == len(listed) or not any(" --hash" in line for line in listed):
        return []
    plain = [HASH.sub("", line) for line in listed if line != "--require-hashes"]
    return [dataclasses.replace(spec, requirements=lines) for lines in (hashed, plain)]


def _error(ended: Exit, origin: str) -> EnvironmentSetupError:
    lines = ended.last_lines
    blamed = (i for i, line in enumerate(lines) if re.match(r"error|ERROR|\s*\xd7", line))
    start = next(blamed, max(0, len(lines) - 3))
    said = " ".join(re.sub(r"^\W+", "", line) for line in lines[start : start + 6] if line)
    said = re.sub(r"\b(error|ERROR|cause|Caused by): ", "", said)[:600].rstrip(". ")
    everything = " ".join(lines)
    passing = bool(_PASSING_TROUBLE.search(everything)) or not _NO_RETRY_HELPS.search(everything)
    error = EnvironmentSetupError(
        f"The job's requirements cannot be installed ({said or f'the installer {ended}'}); "
        f"{'check the package index and' if passing else 'correct'} {origin}."
    )
    error.retryable = passing
    return error
