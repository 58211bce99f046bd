"""Giving the job a home directory and a user name, which a locked-down container lacks."""

from __future__ import annotations

import os
import pwd
from contextlib import suppress
from pathlib import Path


def ensure(spare_home: Path) -> None:
    """Move ``HOME`` to ``spare_home`` if it cannot be written, as libraries keep caches there."""
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:  # PyTorch cannot compile for a user who has no name.
        os.environ.setdefault("USER", "kinetic")
    home = Path(os.path.expanduser("~"))  # noqa: PTH111 - unlike Path's, it never raises
    if os.access(home, os.W_OK):
        return
    (spare_home / ".cache").mkdir(parents=True, exist_ok=True)
    if home.is_absolute() and home != Path("/"):
        # The image may have settings and downloaded models there.
        _link_children(home / ".cache", spare_home / ".cache")
        _link_children(home, spare_home)
    os.environ["HOME"] = str(spare_home)


def _link_children(source: Path, target: Path) -> None:
    with suppress(OSError):  # The folder is missing, or another user's.
        for child in source.iterdir():
            with suppress(FileExistsError):
                (target / child.name).symlink_to(child)
