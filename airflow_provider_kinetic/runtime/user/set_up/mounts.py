"""Mounts a local job's volumes at their paths, visible only to the user process.

The process enters its own mount namespace, so nothing changes on the machine. Even there, an
unprivileged user cannot create a folder such as ``/data``. The process therefore chroots into a new
root that contains bind mounts of the machine's folders and of the volumes.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import namespaces


def mount_volumes(mounts: Mapping[str, str], root: Path) -> None:
    """Make each volume appear at its mount path. Call this before any thread starts.

    :param mounts: The source path for each mount path.
    :param root: A folder that does not exist yet, in which to build the new root.
    """
    sources = {Path(target).resolve(): Path(source) for target, source in mounts.items()}
    try:
        if sys.platform != "linux":
            raise OSError(0, "only Linux can")
        namespaces.enter()
        root.mkdir()
        namespaces.mount("tmpfs", root, "tmpfs")
        # Otherwise binding a parent folder would mount the new root inside itself.
        namespaces.mount("none", root, flags=namespaces.MS_UNBINDABLE)
        _mirror(Path("/"), root, sources)
        for target, source in sources.items():
            _bind(source, root / target.relative_to("/"))
        working_directory = Path.cwd()
        os.chroot(root)
        os.chdir(working_directory)
    except OSError as error:
        raise ConfigurationError(
            f"This machine cannot mount {', '.join(mounts)} for one process ({error.strerror}); "
            "allow user namespaces, or pass each Data as an argument instead of in volumes."
        ) from None


def _mirror(folder: Path, copy: Path, sources: Mapping[Path, Path]) -> None:
    """Recreate ``folder`` in ``copy`` with bind mounts, leaving out the volumes' mount paths."""
    for entry in list(folder.iterdir()):
        mirrored = copy / entry.name
        if entry.is_symlink():
            mirrored.symlink_to(entry.readlink())
        elif any(entry in target.parents for target in sources):
            mirrored.mkdir()
            _mirror(entry, mirrored, sources)
        elif entry not in sources:
            with suppress(FileNotFoundError):  # The entry was removed after it was listed.
                _bind(entry, mirrored)


def _bind(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        target.mkdir()
    else:
        target.touch()
    namespaces.mount(str(source), target, flags=namespaces.MS_BIND | namespaces.MS_REC)
