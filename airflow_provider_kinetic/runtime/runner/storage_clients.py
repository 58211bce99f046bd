"""The storage clients of the processes that read the store for a runner while it installs."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from airflow_provider_kinetic.runtime.contract.protocol import Launch
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.install import environments
from airflow_provider_kinetic.runtime.install.installer import Installer
from airflow_provider_kinetic.runtime.stores import kinds_of


def install_missing(
    uris: Iterable[str], launch: Launch, installer: Installer, scratch: Scratch
) -> list[Path]:
    """Install the clients for some URIs that the image lacks, and return the folders with them."""
    missing = [kind for kind in kinds_of(uris) if not kind.is_installed()]
    for kind in missing:
        spec = environments.install_spec(launch)
        environments.install_storage_client(kind, spec, installer, scratch.storage_client)
    return [scratch.storage_client] if missing else []


def env_with(client_folders: Iterable[Path]) -> dict[str, str]:
    """Return the variables of a child process that can import from these folders."""
    path = [*map(str, client_folders), os.environ.get("PYTHONPATH", "")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))}
