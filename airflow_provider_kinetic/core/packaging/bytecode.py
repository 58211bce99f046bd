"""Bytecode for the modules of a zip, which Python would otherwise compile twice at each import."""

from __future__ import annotations

import importlib.util
import marshal
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

# The flags of a .pyc that is never compared with its source (PEP 552), and its unused hash.
_UNCHECKED = (1).to_bytes(4, "little") + bytes(8)


def compiled(source: Path, shown_as: str) -> bytes:
    """Return a module's .pyc file. Another version of Python ignores it and reads the source.

    :param shown_as: The file's name in tracebacks, in place of its path on this machine.
    """
    # The loader reads __pycache__ if that is current.
    code = SourceFileLoader(source.stem, str(source)).get_code(source.stem)
    assert code is not None
    return importlib.util.MAGIC_NUMBER + _UNCHECKED + marshal.dumps(_renamed(code, shown_as))


def _renamed(code: CodeType, filename: str) -> CodeType:
    constants = (_renamed(c, filename) if isinstance(c, CodeType) else c for c in code.co_consts)
    return code.replace(co_filename=filename, co_consts=tuple(constants))
