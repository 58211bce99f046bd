"""Linux's mount namespaces, in which a local job mounts its inputs unseen by the machine."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

# Flags of unshare(2) and mount(2).
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_UNBINDABLE, _MS_SLAVE = 0x1000, 0x4000, 0x20000, 0x80000


def enter() -> None:
    """Enter a new mount namespace, through a new user namespace if permission is denied.

    Call this before any thread starts.
    """
    try:
        _libc("unshare", _CLONE_NEWNS)
    except PermissionError:
        user, group = os.getuid(), os.getgid()
        _libc("unshare", _CLONE_NEWNS | _CLONE_NEWUSER)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # What the machine mounts later, as an automounter does, still arrives. Nothing goes back.
    mount("none", Path("/"), flags=MS_REC | _MS_SLAVE)


def mount(source: str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    paths = os.fsencode(source), bytes(target)
    _libc("mount", *paths, kind.encode(), ctypes.c_ulong(flags), os.fsencode(options) or None)


def _libc(name: str, *arguments: object) -> None:
    """Call a C library function, and raise ``OSError`` if it fails."""
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
