"""What is neither sent to a job nor saved from it: caches, and what an ignore file lists."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

_TOOL_FOLDER = re.compile(
    r"""(?x) __pycache__ | node_modules | site-packages | .*\.egg-info
    | \. (git | hg | svn | .*cache | ipynb_checkpoints | locks | local | nv | triton)
    | \. (aws | azure | config | docker | gnupg | gsutil | huggingface | kaggle | kube | ssh)"""
)
# Entries that mark a folder as a virtual environment or a cache.
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


def is_skipped(folder: Path) -> bool:
    """Return whether a folder is hidden, a virtual environment or a cache."""
    return folder.name.startswith(".") or belongs_to_a_tool(folder)


def belongs_to_a_tool(folder: Path) -> bool:
    """Return whether a folder is a virtual environment, a cache, or has a tool's logins."""
    return bool(_TOOL_FOLDER.fullmatch(folder.name)) or any(
        os.access(folder / marker, os.F_OK) for marker in _ENVIRONMENT_MARKERS
    )


@dataclass(frozen=True)
class IgnorePattern:
    """A line of an ignore file as regular expressions, which a job can apply with no library."""

    excludes: bool
    # Each also matches everything below a match, while Git tests each entry by itself. So the
    # entry's own name must match too and, for a pattern with a fixed depth, its depth.
    path_regex: str
    name_regex: str
    depth: int | None

    def matches(self, path: Path, folder: Path) -> bool:
        """Return whether the pattern, of an ignore file in ``folder``, matches a path below it."""
        inner = path.relative_to(folder)
        if self.depth not in (None, len(inner.parts)):
            return False
        slash = "/" if path.is_dir() else ""
        return bool(
            re.search(self.name_regex, inner.name + slash)
            and re.search(self.path_regex, inner.as_posix() + slash)
        )
