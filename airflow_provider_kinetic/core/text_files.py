"""Decoding requirements and ignore files, whichever editor or shell saved them."""

import json
import re
from math import inf

import charset_normalizer


def decode(data: bytes) -> str:
    """Return the text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    # Left to guess, the library scores text as prose and reads a short pattern as UTF-16. These
    # arguments make it take the first encoding in which the bytes are valid.
    codecs = [json.detect_encoding(data).removesuffix("-sig"), "cp1252", "latin_1"]
    matches = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=1, threshold=inf, cp_isolation=codecs, preemptive_behaviour=False
    )
    return str(matches.best() or "")


def lines(text: str) -> list[str]:
    """Split at any line ending, and drop the invisible characters that pasting adds."""
    return re.split(r"\r\n|\r|\n", re.sub("[\ufeff\u200b\x1a]", "", text))
