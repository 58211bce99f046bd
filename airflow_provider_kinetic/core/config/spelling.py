"""Suggests the name that a misspelt one was meant to be."""

from __future__ import annotations

import difflib
from collections.abc import Collection

# Above the likeness of "gpu" and "cpu", and no higher than that of "spto" and "spot".
_MIN_LIKENESS = 0.75


def closest(name: str, known: Collection[str]) -> str | None:
    """Return the known name that is spelt nearly alike or has the same first words, if any."""
    name = name.lower()
    related = [k for k in known if name.startswith(f"{k}_") or k.startswith(f"{name}_")]
    matches = difflib.get_close_matches(name, known, n=1, cutoff=_MIN_LIKENESS)
    matches = matches or difflib.get_close_matches(name, related, n=1, cutoff=0)
    return matches[0] if matches else None
