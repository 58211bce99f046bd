"""Reading which global names compiled code uses, and when."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType

_READS_GLOBAL = ("LOAD_GLOBAL", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS")
# Functions that the compiler makes and calls on the spot.
_CALLED_AT_ONCE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>", "<generic parameters")
# What every module has without a statement that binds it.
MODULE_ATTRIBUTES = {
    *("__name__", "__doc__", "__file__", "__package__", "__path__", "__spec__", "__loader__"),
    *("__cached__", "__builtins__", "__annotations__"),
}


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object and those of all functions and classes defined inside it."""
    yield code
    for inner in _inner(code):
        yield from nested(inner)


def run_at_once(code: CodeType) -> Iterator[CodeType]:
    """Yield a code object and its class bodies and comprehensions, but not its functions."""
    yield code
    for inner in _inner(code):
        is_class_body = not inner.co_flags & inspect.CO_OPTIMIZED
        if is_class_body or inner.co_name.startswith(_CALLED_AT_ONCE):
            yield from run_at_once(inner)


def global_names(codes: Iterable[CodeType]) -> set[str]:
    """Return the global and built-in names that some code objects read."""
    names: set[str] = set()
    for code in codes:
        local_names = set()
        for op in dis.get_instructions(code):
            if op.opname == "STORE_NAME":
                local_names.add(op.argval)
            elif op.opname in _READS_GLOBAL or (
                op.opname == "LOAD_NAME" and op.argval not in local_names
            ):
                names.add(op.argval)
    return names - MODULE_ATTRIBUTES


def _inner(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))
