"""How the symbolic links of ``output_dir()`` are stored in an output location."""

from __future__ import annotations

import posixpath
from collections import defaultdict
from collections.abc import Iterator

from airflow_provider_kinetic.runtime.outputs.manifests import Entry, Kind, Tree


def without_links(tree: Tree) -> Tree:
    """Replace each link with a copy of its target, because buckets have no links.

    Links that are broken or form a loop are dropped.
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
            yield from expand(name, entry.target, followed | {source})

    children: dict[str, list[str]] = defaultdict(list)
    for name in tree:
        children[posixpath.dirname(name)].append(name)
    flat = {name: entry for name, entry in tree.items() if entry.kind is not Kind.LINK}
    for name in tree.keys() - flat.keys():
        flat.update(expand(name, name, frozenset()))
    return flat
