"""Installing requirements with uv or pip, and turning a failure into a one-line error.

pip stays as the fallback because an image may have a pip.conf, which uv does not read, or an index
that does not serve uv. pip's settings are translated because uv ignores the PIP_* variables, and
``--pre`` and ``--trusted-host`` in a requirements file.

pip takes the highest version on any index, so a stranger's package on PyPI can replace a private
one. uv is told to take the first index with a version that fits, and to ask PyPI last.
"""

from __future__ import annotations

import configparser
import os
import re
import shutil
import ssl
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from airflow_provider_kinetic.exceptions import EnvironmentSetupError
from airflow_provider_kinetic.runtime.install.uv_settings import Settings, expand, pyproject
from airflow_provider_kinetic.runtime.process.supervisor import ExitStatus, Supervisor
from airflow_provider_kinetic.runtime.stores.cache_volume import own_volume

# The start of the message of a failed install, by which callers recognize it.
NOT_INSTALLED = "The job's requirements cannot be installed"
# A requirement's --hash option, which packaging's parser does not accept.
HASH = re.compile(r" --hash[= ]\S+")
INDEX_OPTIONS = ("--index-url", "--extra-index-url", "--no-index", "--find-links", "--trusted-host")

# Installer output that shows whether a retry may help.
_TRANSIENT_FAILURE = re.compile(
    r"failed to (fetch|download(?! and build))|error sending request|timed out|no space left"
    r"|after connection broken",
    re.IGNORECASE,
)
_PERMANENT_FAILURE = re.compile(
    r"no solution found|failed to (build|parse)|hash mismatch|no matching distribution"
    r"|ResolutionImpossible|no module named pip",
    re.IGNORECASE,
)
# Options that uv ignores in a requirements file, and the arguments that replace them.
_UV_ARGUMENTS = {"--trusted-host": "--allow-insecure-host", "--pre": "--prerelease=allow"}
_INDEX_SETTINGS = (
    "index",
    "index-url",
    "extra-index-url",
    "no-index",
    "find-links",
    "allow-insecure-host",
)
# uv's and pip's variables for the same setting. Either one works with both installers.
_EQUIVALENT_VARIABLES = (
    ("UV_DEFAULT_INDEX", "PIP_INDEX_URL"),
    ("UV_INDEX_URL", "PIP_INDEX_URL"),
    ("UV_EXTRA_INDEX_URL", "PIP_EXTRA_INDEX_URL"),
    ("UV_INSECURE_HOST", "PIP_TRUSTED_HOST"),
    ("SSL_CLIENT_CERT", "PIP_CLIENT_CERT"),
    ("ALL_PROXY", "PIP_PROXY"),
)
_PLAIN_HTTP_HOST = re.compile(r"(?<!\S)http://(?:[^/\s]*@)?([^/\s]+)")
_PYPI = re.compile(r"https?://pypi(\.python)?\.org/")
_PIP_FILES = ("/etc/xdg/pip/pip.conf", "/etc/pip.conf", "~/.pip/pip.conf", "~/.config/pip/pip.conf")


def find_uv() -> str | None:
    """Return the path of uv, from its Python package or else from PATH."""
    with suppress(ImportError, FileNotFoundError):
        from uv import find_uv_bin

        return find_uv_bin()
    return shutil.which("uv")


@dataclass(frozen=True)
class InstallSpec:
    """What to install: requirement and option lines, and constraints."""

    requirements: Sequence[str]
    constraints: Sequence[str]
    # The file or setting that an error tells the user to correct.
    origin: str
    uv_settings: Settings = field(default_factory=dict)

    def from_same_index(self, requirement: str, origin: str) -> InstallSpec:
        """Return a spec for one other requirement, with this spec's index options."""
        options = [line for line in self.requirements if line.startswith(INDEX_OPTIONS)]
        settings = self.uv_settings.items()
        of_index = {key: value for key, value in settings if key in _INDEX_SETTINGS}
        return InstallSpec([*options, requirement], [], origin, of_index)


class Installer:
    """Runs uv, or pip if uv is unavailable, with the job's index settings."""

    def __init__(self, supervisor: Supervisor, env: Mapping[str, str], workspace: Path) -> None:
        self.supervisor = supervisor
        self.uv = find_uv()
        self.env = _for_both_installers(env) | {"UV_NO_WRAP": "1", "PIP_PROGRESS_BAR": "off"}
        self.env |= {"PIP_ROOT_USER_ACTION": "ignore", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        self._workspace = workspace
        self._uv_fetch_attempted = False

    @property
    def sources(self) -> list[str]:
        """PIP_NO_INDEX and PIP_FIND_LINKS as command-line options, since uv reads neither."""
        no_index = self.env.get("PIP_NO_INDEX", "").lower() in ("1", "true", "yes", "on")
        pip_links = "" if "UV_FIND_LINKS" in self.env else self.env.get("PIP_FIND_LINKS", "")
        # uv fails on a missing folder, which pip ignores.
        links = [link for link in pip_links.split() if "://" in link or Path(link).exists()]
        options = [f"--find-links={link}" for link in links]
        return ["--no-index", *options] if no_index else options

    def install_into_image(self, spec: InstallSpec, *options: str | Path) -> None:
        """Install for the running Python. Only for containers, as system packages may change."""
        self.env["PIP_BREAK_SYSTEM_PACKAGES"] = self.env["UV_BREAK_SYSTEM_PACKAGES"] = "1"
        if not self.uv and not self._uv_fetch_attempted:
            self._uv_fetch_attempted = True
            self._fetch_uv(spec)
        options += ("--python", sys.executable) if self.uv else ()
        volume = own_volume(self.supervisor.log.info)
        if volume is None or "UV_OFFLINE" in self.env:
            self.install(spec, *options, "--no-cache" if self.uv else "--no-cache-dir")
            return
        from airflow_provider_kinetic.runtime.install.cached_wheels import cache_folder

        self.env.pop("UV_NO_CACHE", None)  # Many images set it, for their own build.
        # uv then asks the index about each cached wheel, with this job's credentials.
        options += ("--refresh",) if self.uv else ()
        with cache_folder(volume, spec.requirements, self.env, self.supervisor) as folder:
            self.install(spec, *options, "--cache-dir", folder)

    def install_into_folder(self, spec: InstallSpec, folder: Path, *options: str) -> None:
        """Install for the running Python, into a folder on the workspace's volume."""
        # uv unpacks in TMPDIR, and must copy every file if that is on another volume.
        usual = self.env.get("TMPDIR") or tempfile.gettempdir()
        self.env["TMPDIR"] = str(self._workspace)
        try:
            self.install_into_image(spec, *options, "--target", folder)
        finally:
            self.env["TMPDIR"] = usual

    def uninstall(self, names: Sequence[str], spec: InstallSpec) -> None:
        """Remove packages that ``install_into_image`` has installed."""
        with_uv = [self.uv or "uv", "pip", "uninstall", "--no-cache", "--python", sys.executable]
        with_pip = [sys.executable, "-m", "pip", "uninstall", "--yes"]
        if names:
            self.run([*(with_uv if self.uv else with_pip), *names], spec)

    def _fetch_uv(self, spec: InstallSpec) -> None:
        """Install uv with pip and set ``self.uv``, unless the image has a pip.conf."""
        log, folder = self.supervisor.log.info, self._workspace / "uv"
        if configured := _pip_conf(self.env):
            # Only uv can ask several indexes in order.
            if not _extra_indexes(spec.requirements, configured | self.env):
                log("Installing with pip, as uv would not read the image's pip.conf")
                return
            if configured.get("PIP_CERT"):
                self.env["SSL_CERT_FILE"] = self.env.get("PIP_CERT", configured["PIP_CERT"])
            if any(line.startswith("--index-url") for line in spec.requirements):
                configured.pop("PIP_INDEX_URL", None)  # uv would prefer the variable.
            self.env = _for_both_installers(configured | self.env)
        try:
            uv = spec.from_same_index("uv", spec.origin)
            self.install_into_folder(uv, folder, "--quiet", "--only-binary=uv", "--retries=1")
        except EnvironmentSetupError as error:
            if error.retryable and _extra_indexes(spec.requirements, self.env):
                raise
            log("Installing with pip, as uv cannot be had from the index")
        self.uv = shutil.which("uv", path=folder / "bin")

    def install(self, spec: InstallSpec, *options: str | Path, fds: Sequence[int] = ()) -> None:
        """Run ``uv pip install`` or ``pip install``. The process inherits the open ``fds``."""
        if not self.uv and spec.uv_settings:
            spec = self._for_pip(spec)
        if not self.uv and (steps := _split_by_hashes(spec)):
            for step in steps:
                self.install(step, *options, fds=fds)
            return
        requirements_file = self._workspace / "requirements.txt"
        constraints_file = self._workspace / "constraints.txt"
        project_file = self._workspace / "project" / "pyproject.toml"
        program = [self.uv, "pip"] if self.uv else [sys.executable, "-m", "pip"]
        lines, uv_args = _to_uv_syntax(spec.requirements) if self.uv else (spec.requirements, [])
        try:
            requirements_file.write_text("\n".join(lines), encoding="utf-8")
            constraints_file.write_text("\n".join(spec.constraints), encoding="utf-8")
            command = [*program, "install", *self.sources, *uv_args, *options]
            if settings := spec.uv_settings:
                plain = [HASH.sub("", line) for line in lines]
                project_file.parent.mkdir(exist_ok=True)
                project_file.write_text(pyproject(settings, plain, self.env), "utf-8")
                command += ["--directory", project_file.parent, "-r", project_file]
            constraints = ("-c", constraints_file) if spec.constraints else ()
            self.run([*command, "-r", requirements_file, *constraints], spec, fds)
        finally:  # The files may hold an index's password.
            for file in (requirements_file, constraints_file, project_file):
                file.unlink(missing_ok=True)

    def _for_pip(self, spec: InstallSpec) -> InstallSpec:
        """Return a spec without uv's settings, of which pip gets only the default index."""
        settings = spec.uv_settings
        if settings.get("sources"):  # pip would take a stranger's package of the same name.
            error = EnvironmentSetupError(
                f"{spec.origin} has [tool.uv.sources], which pip cannot obey; add uv to the image."
            )
            error.retryable = False
            raise error
        if spec.requirements[-1:] != ["uv"]:
            self.supervisor.log.info("pip obeys only the default index of the project's [tool.uv]")
        defaults = [index["url"] for index in settings.get("index", ()) if index.get("default")]
        options = [f"--index-url {url}" for url in defaults[:1]]
        return InstallSpec([*options, *spec.requirements], spec.constraints, spec.origin)

    def run(self, argv: Sequence[str | Path], spec: InstallSpec, fds: Sequence[int] = ()) -> None:
        """Run an installer command, and raise ``EnvironmentSetupError`` if it fails."""
        env = self.env | _index_order(spec.requirements, self.env)
        # Run in /, so that uv does not pick up the settings of a project.
        result = self.supervisor.run(argv, env, cwd=Path("/"), pass_fds=fds)
        if result.code:
            raise _install_error(result, spec.origin)


def _to_uv_syntax(requirements: Sequence[str]) -> tuple[Sequence[str], list[str]]:
    """Split lines written for pip into uv's requirements file and its command-line arguments."""
    lines, arguments = [], []
    for line in requirements:
        name, *value = line.split(" ", 1)
        if name in _UV_ARGUMENTS:
            arguments.append("=".join([_UV_ARGUMENTS[name], *value]))
        # uv checks every given hash anyway, and the added frameworks have no hashes.
        elif name not in ("--require-hashes", "--prefer-binary"):
            lines.append(line)
    return lines, list(dict.fromkeys(arguments))


def _split_by_hashes(spec: InstallSpec) -> list[InstallSpec]:
    """Return two installs for pip if only some requirements have hashes, or else none.

    pip needs a hash on every line or on none, so the first install checks the hashed lines.
    """
    lines = spec.requirements
    hashed = [line for line in lines if line.startswith("-") or " --hash" in line]
    if len(hashed) == len(lines) or not any(" --hash" in line for line in lines):
        return []
    plain = [HASH.sub("", line) for line in lines if line != "--require-hashes"]
    return [replace(spec, requirements=hashed), replace(spec, requirements=plain)]


def _install_error(result: ExitStatus, origin: str) -> EnvironmentSetupError:
    """Summarise the installer's output. The error is retryable unless clearly permanent."""
    lines = result.last_lines
    error_lines = (i for i, line in enumerate(lines) if re.match(r"error|ERROR|\s*\xd7", line))
    start = next(error_lines, max(0, len(lines) - 3))
    summary = " ".join(re.sub(r"^\W+", "", line) for line in lines[start : start + 6] if line)
    summary = re.sub(r"\b(error|ERROR|cause|Caused by): ", "", summary)[:600].rstrip(". ")
    output = " ".join(lines)
    retryable = bool(_TRANSIENT_FAILURE.search(output)) or not _PERMANENT_FAILURE.search(output)
    error = EnvironmentSetupError(
        f"{NOT_INSTALLED} ({summary or f'the installer {result}'}); "
        f"{'check the package index and' if retryable else 'correct'} {origin}."
    )
    error.retryable = retryable
    return error


def _for_both_installers(given: Mapping[str, str]) -> dict[str, str]:
    """Return the variables, with each setting of one installer also in the other's terms."""
    env = dict(given)
    for uv_name, pip_name in _EQUIVALENT_VARIABLES:
        if value := given.get(uv_name) or given.get(pip_name):
            env = {uv_name: value, pip_name: value} | env
    # uv uses an index on plain HTTP as it is. pip, which fetches uv, must be told to.
    indexes = (env.get(name, "") for name in ("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL"))
    if hosts := _PLAIN_HTTP_HOST.findall(" ".join(indexes)):
        env["PIP_TRUSTED_HOST"] = " ".join([*env.get("PIP_TRUSTED_HOST", "").split(), *hosts])
    # By default uv trusts only its bundled CA certificates.
    if ca_file := env.get("PIP_CERT") or ssl.get_default_verify_paths().cafile:
        env.setdefault("SSL_CERT_FILE", ca_file)
    return env


def _pip_conf(env: Mapping[str, str]) -> dict[str, str]:
    """Return the settings in the image's pip.conf files, as pip's variables."""
    if env.get("PIP_CONFIG_FILE") == os.devnull:  # This is pip's way to turn them off.
        return {}
    files = (*_PIP_FILES, f"{sys.prefix}/pip.conf", env.get("PIP_CONFIG_FILE", ""))
    parser = configparser.RawConfigParser(strict=False)
    parser.read(map(os.path.expanduser, files), "utf-8")
    return {
        f"PIP_{key.upper().replace('-', '_')}": " ".join(value.split())
        for section in filter(parser.has_section, ("global", "install"))
        for key, value in parser.items(section)
    }


def _extra_indexes(lines: Sequence[str], env: Mapping[str, str]) -> list[str]:
    return [
        *env.get("PIP_EXTRA_INDEX_URL", "").split(),
        *_option_values("--extra-index-url", lines),
    ]


def _index_order(lines: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make uv ask the extra indexes, then the default one, then PyPI."""
    if not (extras := _extra_indexes(lines, env)):
        return {}
    variables = {"UV_INDEX_STRATEGY": env.get("UV_INDEX_STRATEGY", "unsafe-first-match")}
    if any(map(_PYPI.match, extras)):  # uv would ask it before the default index.
        default = env.get("PIP_INDEX_URL", "").split() or _option_values("--index-url", lines)
        private = [expand(url, env) for url in (*extras, *default) if not _PYPI.match(url)]
        variables["UV_INDEX"] = " ".join([*env.get("UV_INDEX", "").split(), *private])
    return variables


def _option_values(option: str, lines: Sequence[str]) -> list[str]:
    return [line.partition(" ")[2] for line in lines if line.startswith(f"{option} ")]
