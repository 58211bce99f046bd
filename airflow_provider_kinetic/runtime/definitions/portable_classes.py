"""Pickling the classes of libraries whose own names another process would not find."""

from __future__ import annotations

import operator
import pathlib
from typing import Any


def reduce(cls: type) -> Any:
    """Return how to pickle such a class, or None for any other."""
    if cls.__module__ == "pathlib._local":  # Only Python 3.13 keeps its paths there.
        return getattr, (pathlib, cls.__name__)
    # pydantic makes a class for each `Model[int]`.
    generic = vars(cls).get("__pydantic_generic_metadata__")
    if generic and generic["origin"]:
        return operator.getitem, (generic["origin"], generic["args"])
    return None
