"""Preparing the user process's Python environment: a cached venv, or the image's own."""

from __future__ import annotations

import fcntl
import hashlib
import importlib
import json
import os
import platform
import re
import shutil
import sys
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.exceptions import EnvironmentSetupError
from airflow_provider_kinetic.runtime.contract.protocol import Launch, Packages
from airflow_provider_kinetic.runtime.install.installer import Installer, InstallSpec
from airflow_provider_kinetic.runtime.install.preinstalled import is_satisfied
from airflow_provider_kinetic.runtime.stores import StoreKind

# Variables that change what uv installs, and so are part of a cached environment's key.
_INDEX_SETTINGS = re.compile(r"UV_(\w*INDEX(_URL)?|FIND_LINKS|CONSTRAINT|OVERRIDE|EXCLUDE_NEWER)")
# Install folders in a bundled image, which any user can write in the build and read in a pod.
BUNDLED_PACKAGES = Path("/var/tmp/kinetic/packages")
BUNDLED_CLIENT = Path("/var/tmp/kinetic/client")


@dataclass(frozen=True)
class Environment:
    """The Python that runs the function, and a folder to add to its import path, if any."""

    python: Path = Path(sys.executable)
    extra_packages: Path | None = None


def cache_root() -> Path:
    """Return the provider's folder in the user's cache directory."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base, "airflow-provider-kinetic")


def install_spec(launch: Launch) -> InstallSpec:
    return InstallSpec(launch.requirements, launch.constraints, launch.requirements_origin)


def prepare(launch: Launch, installer: Installer, spare_folder: Path) -> Environment:
    """Return the job's environment, after installing its requirements if necessary."""
    if launch.packages is Packages.CACHED:
        return Environment(_cached_python(install_spec(launch), installer))
    if launch.packages is Packages.INSTALLED:
        return add_to_image(install_spec(launch), installer, spare_folder)
    if launch.packages is Packages.BUNDLED and BUNDLED_PACKAGES.is_dir():
        return Environment(extra_packages=BUNDLED_PACKAGES)
    return Environment()


def add_to_image(spec: InstallSpec, installer: Installer, spare_folder: Path) -> Environment:
    """Install what the image lacks, into ``spare_folder`` if site-packages is read-only."""
    started = time.monotonic()
    if is_satisfied(spec.requirements, spec.constraints):
        took = time.monotonic() - started
        installer.supervisor.log.info(f"The image meets the requirements (checked in {took:.2f} s)")
        return Environment()
    if os.access(sysconfig.get_path("purelib"), os.W_OK):
        installer.install_into_image(spec)
        return Environment()
    installer.install_into_image(spec, "--target", spare_folder)
    return Environment(extra_packages=spare_folder)


def provide_storage_client(
    kind: StoreKind, spec: InstallSpec, installer: Installer, folder: Path
) -> None:
    """Install a store's client library for the runner alone, unless the image has it."""
    if kind.is_installed():
        return
    if BUNDLED_CLIENT.is_dir():
        folder = BUNDLED_CLIENT
    else:
        project = kind.requirement.partition(">")[0]
        installer.supervisor.log.info(f"Installing {project}, which the image lacks")
        origin = f"the image, which needs {project} or an index"
        client = spec.from_same_index(kind.requirement, origin)
        installer.install_into_image(client, "--quiet", "--target", folder)
    sys.path.insert(1, str(folder))
    # Looking for the library may have imported the image's own part of its namespace package.
    for name in [name for name in sys.modules if name.partition(".")[0] == kind.package]:
        del sys.modules[name]
    importlib.invalidate_caches()


def _cached_python(spec: InstallSpec, installer: Installer) -> Path:
    """Return the Python of the cached venv for ``spec``, building the venv on first use."""
    log = installer.supervisor.log.info
    home = cache_root() / "environments" / _cache_key(spec, installer)
    python, complete = home / "bin" / "python", home / ".complete"
    home.parent.mkdir(parents=True, exist_ok=True)
    with home.with_suffix(".lock").open("w") as lock:
        _wait_for_lock(lock.fileno(), installer)
        if complete.exists() and python.exists():
            log(f"Using the cached environment {home}")
            return python
        log(f"Installing requirements into {home}")
        shutil.rmtree(home, ignore_errors=True)
        try:
            create = ["venv", "--quiet", "--no-project", "--python", sys.executable, str(home)]
            installer.run([installer.uv or "uv", *create], spec)
            # uv inherits the lock, so no other job rebuilds under a uv that outlived its job.
            installer.install(spec, "--python", python, fds=[lock.fileno()])
        except EnvironmentSetupError:
            shutil.rmtree(home, ignore_errors=True)
            raise
        complete.touch()
    return python


def _cache_key(spec: InstallSpec, installer: Installer) -> str:
    """Return a hash of everything that decides a cached venv's contents."""
    inputs = [
        sorted(spec.requirements),
        sorted(spec.constraints),
        installer.sources,
        [sys.version, sys.base_prefix, platform.machine()],
        sorted(item for item in installer.env.items() if _INDEX_SETTINGS.fullmatch(item[0])),
    ]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:20]


def _wait_for_lock(lock: int, installer: Installer) -> None:
    """Wait for an exclusive lock on an open file, or raise if the job is stopped first."""
    polls = 0
    while not installer.supervisor.is_stopped:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if (polls := polls + 1) == 5:
                installer.supervisor.log.info("Waiting for another job that installs the same")
            time.sleep(0.1)
    raise EnvironmentSetupError("The job was stopped while it waited for its environment.")
