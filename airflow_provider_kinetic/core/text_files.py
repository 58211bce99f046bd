"""Decoding a text file however an editor or a shell saved it."""

from __future__ import annotations

import codecs
import re

# UTF-32's marks come first, as one begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def decode(data: bytes) -> str:
    marked = (encoding for marks, encoding in _BYTE_ORDER_MARKS if data.startswith(marks))
    unmarked = {0: "utf-16-be", 1: "utf-16-le"}.get(data[:2].find(0), "utf-8-sig")
    try:
        return data.decode(next(marked, unmarked))
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def lines(text: str) -> list[str]:
    """Split at any line ending, and drop the invisible characters that pasting brings."""
    return re.split(r"\r\n|\r|\n", re.sub("[\ufeff\u200b\x1a]", "", text))
