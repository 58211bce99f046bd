"""Comparing a copy of a file, folder or link with its original."""

from __future__ import annotations

import filecmp
import os
from pathlib import Path


def is_same(copy: Path, original: Path) -> bool:
    """Return whether two files or folders hold the same. Equal sizes and times count as proof."""
    if copy.is_symlink():
        return original.is_symlink() and link_text(copy) == link_text(original)
    if not (copy.is_dir() and original.is_dir()):
        return copy.is_file() and original.is_file() and filecmp.cmp(copy, original)
    names = {child.name for child in copy.iterdir()}
    if names != {child.name for child in original.iterdir()}:
        return False
    return all(is_same(copy / name, original / name) for name in names)


def link_text(link: str | Path) -> str:
    """Return where a symbolic link points, relative to its folder."""
    text = str(Path(link).readlink())
    if not text.startswith("/"):
        return text
    return os.path.relpath(os.path.realpath(link), Path(link).parent.resolve())
