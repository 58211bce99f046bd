"""Decoding requirements and ignore files, whichever editor or shell saved them."""

from __future__ import annotations

import re
from math import inf
from pathlib import Path

import charset_normalizer

from airflow_provider_kinetic.exceptions import ConfigurationError

# latin_1 accepts the five bytes that cp1252 lacks, so a comment in any code page does no harm.
# utf_16_le and utf_16_be are left out, as they would win for short files such as "^old$\n".
_CODECS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def decode(data: bytes, path: Path) -> str:
    """Return the text of a file's bytes. ``path`` is for the error message."""
    # The library scores text as prose, which patterns and pins are not. With a one-byte sample
    # and no threshold, the BOM decides, or else the first encoding in which the bytes are valid.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=1, threshold=inf, cp_isolation=_CODECS, preemptive_behaviour=False
    ).best()
    text = str(match or "")
    # UTF-16 without a BOM comes back with one NUL per character, if all of them are in Latin-1.
    if match is None or text.count("\0") not in (0, len(text) / 2):
        raise ConfigurationError(f"{path} is not text in a known encoding; save it as UTF-8.")
    return text.replace("\0", "")


def lines(text: str) -> list[str]:
    """Split at any line ending, and drop the invisible characters that pasting adds."""
    return re.split(r"\r\n|\r|\n", re.sub("[\ufeff\u200b\x1a]", "", text))
