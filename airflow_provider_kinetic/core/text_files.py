"""Decoding requirements and ignore files, whichever editor or shell saved them."""

import json
import re


def decode(data: bytes) -> str:
    """Return the text of a file in UTF-8, UTF-16 or UTF-32, with U+FFFD for any other byte."""
    return data.decode(json.detect_encoding(data), "replace")


def lines(text: str) -> list[str]:
    """Split at any line ending, and drop the invisible characters that pasting adds."""
    return re.split(r"\r\n|\r|\n", re.sub("[\ufeff\u200b\x1a]", "", text))
