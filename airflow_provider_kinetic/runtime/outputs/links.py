"""How the symbolic links of ``output_dir()`` are stored in an output location.

Each link is published as a copy of its target, so that any reader of a bucket finds bytes at every
name. The copy's attributes say which link it is for. In a directory it then becomes that link.
"""

from __future__ import annotations

import posixpath
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from airflow_provider_kinetic.runtime.contract.store import Attributes, Store
from airflow_provider_kinetic.runtime.outputs.manifests import Entry, Kind, Tree, parents
from airflow_provider_kinetic.runtime.stores import is_bucket_uri
from airflow_provider_kinetic.runtime.stores.attributes import (
    FolderRestorer,
    inner_link_above,
    is_inner_link,
)


def without_links(tree: Tree) -> Tree:
    """Replace each link with a copy of its target, because buckets have no links.

    The copy keeps the link's text. Links that are broken or form a loop are dropped.
    """

    def expand(name: str, source: str, followed: frozenset[str]) -> Iterator[tuple[str, Entry]]:
        """Yield ``source`` and all entries below it, renamed to ``name``."""
        entry = tree.get(source)
        if entry is None or source in followed:
            return
        if entry.kind is not Kind.LINK:
            yield name, entry
            for child in children[source]:
                yield from expand(f"{name}/{posixpath.basename(child)}", child, followed)
        elif entry.target is not None and not source.startswith(f"{entry.target}/"):
            for copy, original in expand(name, entry.target, followed | {source}):
                yield copy, replace(original, link=entry.link) if copy == name else original

    children: dict[str, list[str]] = defaultdict(list)
    for name in tree:
        children[posixpath.dirname(name)].append(name)
    flat = {name: entry for name, entry in tree.items() if entry.kind is not Kind.LINK}
    for name in tree.keys() - flat.keys():
        flat.update(expand(name, name, frozenset()))
    return flat


def attributes_of(tree: Tree, name: str) -> Attributes:
    """Return the attributes to store with an entry of a tree that ``without_links`` has made."""
    entry = tree[name]
    levels = [entry, *(tree[folder] for folder in takewhile(tree.__contains__, parents(name)))]
    has_times = all(level.mtime_ns is not None for level in levels)
    return Attributes(
        times=tuple(level.mtime_ns or 0 for level in levels) if has_times else (),
        links=tuple(level.link for level in levels),
        is_executable=entry.kind is Kind.FILE and bool((entry.mode or 0) & stat.S_IXUSR),
    )


def restore(location: Store, tree: Tree) -> None:
    """In a directory, make the links of a tree that was published, and set its folders' times."""
    if root := _directory_of(location):
        restorer = FolderRestorer(root)
        for name, entry in tree.items():
            if entry.link or entry.kind is Kind.FOLDER:
                restorer.add(name, attributes_of(tree, name), is_folder=entry.kind is Kind.FOLDER)
        restorer.finish()


def links_above(location: Store, names: Iterable[str]) -> dict[str, Path]:
    """Return the names that a directory has behind a link to one of its folders, with that link.

    To write or delete such a name would change a file of another name.
    """
    if (root := _directory_of(location)) is None:
        return {}
    return {name: link for name in names if (link := inner_link_above(root, name))}


def remove_links_above(location: Store, names: Iterable[str]) -> None:
    """Remove the links that ``links_above`` finds. What they lead to stays."""
    for link in set(links_above(location, names).values()):
        link.unlink(missing_ok=True)


def remove_broken_links(location: Store, names: Iterable[str]) -> None:
    """In a directory, remove the links at or above some names whose targets were withdrawn."""
    if root := _directory_of(location):
        for path in {root / each for name in names for each in (name, *parents(name))}:
            if is_inner_link(root, path) and not path.exists():
                path.unlink(missing_ok=True)


def _directory_of(location: Store) -> Path | None:
    return None if is_bucket_uri(location.uri) else Path(location.uri)
