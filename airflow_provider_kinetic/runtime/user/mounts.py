"""Showing a local job its volumes at their paths, with nothing changed on the machine.

The process moves into a mount namespace of its own. A user cannot make a folder such as ``/data``
even there, so it gets a new root that holds the machine's folders beside the volumes.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.exceptions import ConfigurationError

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _UNBINDABLE, _PRIVATE = 0x1000, 0x4000, 0x20000, 0x40000


def show(mounts: Mapping[str, str], root: Path) -> None:
    """Call it before any thread starts. ``root`` is a new folder to build the view in."""
    sources = {Path(target).resolve(): Path(source) for target, source in mounts.items()}
    try:
        if sys.platform != "linux":
            raise OSError(0, "only Linux can")
        _enter_namespace()
        root.mkdir()
        _mount("tmpfs", root, "tmpfs")
        _mount("none", root, flags=_UNBINDABLE)  # Or binding its parent would copy it into itself.
        _mirror(Path("/"), root, sources)
        for target, source in sources.items():
            _bind(source, root / target.relative_to("/"))
        folder = Path.cwd()
        os.chroot(root)
        os.chdir(folder)
    except OSError as error:
        raise ConfigurationError(
            f"This machine cannot mount {', '.join(mounts)} for one process ({error.strerror}); "
            "allow user namespaces, or pass each Data as an argument instead of in volumes."
        ) from None


def _enter_namespace() -> None:
    with suppress(PermissionError):
        _call("unshare", _NEW_MOUNTS)
        return _mount("none", Path("/"), flags=_RECURSIVE | _PRIVATE)
    user, group = os.getuid(), os.getgid()
    _call("unshare", _NEW_MOUNTS | _NEW_USERS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    return _mount("none", Path("/"), flags=_RECURSIVE | _PRIVATE)


def _mirror(folder: Path, copy: Path, sources: Mapping[Path, Path]) -> None:
    for entry in list(folder.iterdir()):
        twin = copy / entry.name
        if entry.is_symlink():
            twin.symlink_to(entry.readlink())
        elif any(entry in target.parents for target in sources):
            twin.mkdir()
            _mirror(entry, twin, sources)
        elif entry not in sources:
            with suppress(FileNotFoundError):  # It has just been removed.
                _bind(entry, twin)


def _bind(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.mkdir() if source.is_dir() else target.touch()
    _mount(str(source), target, flags=_BIND | _RECURSIVE)


def _mount(source: str, target: Path, kind: str = "", flags: int = 0) -> None:
    _call("mount", os.fsencode(source), bytes(target), kind.encode(), ctypes.c_ulong(flags), None)


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
