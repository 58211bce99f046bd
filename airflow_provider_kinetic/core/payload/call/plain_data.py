"""Telling plain data, which means the same in any process, from other objects."""

from __future__ import annotations

import argparse
import ast
import collections
import datetime
import decimal
import fractions
import types
from collections.abc import Iterator
from pathlib import PosixPath, PurePosixPath
from typing import Any

_SCALARS = (
    *(type(None), bool, int, float, complex, str, bytes, range, PosixPath, PurePosixPath),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
    *(decimal.Decimal, fractions.Fraction),
)
_SEQUENCES = (list, tuple, set, frozenset)
_MAPPINGS = (dict, collections.OrderedDict, collections.Counter)
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_EMPTY_CONTAINERS = {"dict": dict, "list": list, "OrderedDict": collections.OrderedDict}

NOT_LITERAL = object()


def is_scalar(value: object) -> bool:
    return type(value) in _SCALARS


def is_plain(value: object) -> bool:
    """Return whether a value is made only of numbers, text, dates, paths and containers."""
    return all(map(is_scalar, leaves(value)))


def leaves(value: object) -> Iterator[object]:
    """Yield what is left of a value when every built-in container in it is opened."""
    pending: list[Any] = [value]
    opened = set()
    while pending:
        item = pending.pop()
        if type(item) not in (*_SEQUENCES, *_MAPPINGS, *_NAMESPACES):
            yield item
        elif id(item) not in opened:
            opened.add(id(item))
            contents = vars(item) if type(item) in _NAMESPACES else item
            pending += contents
            if isinstance(contents, dict):
                pending += contents.values()


def literal(node: ast.expr | None) -> object:
    """Return the value of a literal or of a call such as ``dict()``, or else ``NOT_LITERAL``."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        if node.func.id in _EMPTY_CONTAINERS and not (node.args or node.keywords):
            return _EMPTY_CONTAINERS[node.func.id]()
        if node.func.id == "defaultdict" and len(node.args) == 1:
            return collections.defaultdict()
    try:
        return NOT_LITERAL if node is None else ast.literal_eval(node)
    except (ValueError, TypeError):
        return NOT_LITERAL


def is_still(value: object, initial: object) -> bool:
    """Return whether a value is the same as a literal. ``True`` is not the same as ``1``."""
    if type(value) is not type(initial):
        return False
    # An array in a container would make `==` fail.
    is_empty = isinstance(value, dict) and not value
    return (is_empty or is_plain(value)) and bool(value == initial)
