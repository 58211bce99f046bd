"""Naming a few of many things in a message."""

from collections.abc import Sequence


def first_few(names: Sequence[str], most: int = 5) -> str:
    """Return a text such as "a, b and 3 more"."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
