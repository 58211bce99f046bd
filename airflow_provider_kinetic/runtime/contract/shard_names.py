"""Which files are shards, and what shards are called."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.shards import INDEX_NAME


def of_position(position: int) -> str:
    return f"{position:06}"


def is_storable(name: str) -> bool:
    """Return whether every store takes a name: it is UTF-8, with no control character."""
    return not re.search(r"[\0-\x1f\ud800-\udfff]", name)


def matches(name: str, pattern: str) -> bool:
    """Return whether a file's path in its folder fits a pattern.

    As in a shell, only a part that starts with a dot fits a hidden name.
    """
    parts = pattern.removeprefix("./").split("/") if "/" in pattern else ["**", pattern]
    # The index of an earlier task's shards is no shard of the next.
    return name != INDEX_NAME and _fits(name.split("/"), parts)


def _fits(names: Sequence[str], parts: Sequence[str]) -> bool:
    if not names or not parts:
        return not names and not parts
    is_visible = not names[0].startswith(".") or parts[0].startswith(".")
    if parts[0] != "**":
        return is_visible and fnmatchcase(names[0], parts[0]) and _fits(names[1:], parts[1:])
    return _fits(names, parts[1:] or ["*"]) or (is_visible and _fits(names[1:], parts))


def in_index(index: Path) -> set[int]:
    """Return the hash of the path of each file in an index. Their names could fill the memory."""
    try:
        with index.open("rb") as lines:
            shards = map(json.loads, filter(bytes.strip, lines))
            return {hash(f"{each['name']}/{file}") for each in shards for file in each["files"]}
    except (ValueError, TypeError, KeyError):
        raise ConfigurationError(
            f"The shards' folder has a damaged {INDEX_NAME}; delete it."
        ) from None


def in_folder(root: str | os.PathLike[str], pattern: str) -> Iterator[str]:
    """Yield the files that fit a pattern, in a bucket's order. Links are followed."""

    def walk(folder: str, ancestors: tuple[Path, ...]) -> Iterator[str]:
        if (real := Path(root, folder).resolve()) in ancestors:
            raise ConfigurationError(f"{root}/{folder} links to a folder that holds it; remove it.")
        with os.scandir(real) as entries:
            names = sorted(f"{each.name}/" if each.is_dir() else each.name for each in entries)
        for name in names:
            if not name.endswith("/"):
                yield folder + name
            elif not name.startswith(".") or "/." in f"/{pattern}":
                yield from walk(folder + name, (*ancestors, real))

    return (name for name in walk("", ()) if matches(name, pattern))
