"""Masks secrets in logs and error messages."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import quote, quote_plus

from airflow_provider_kinetic.runtime.contract.secrets import (
    JSON_FIELD,
    SHORTEST_SECRET,
    may_be_secret,
    url_credentials,
)

MASK = "***"


def mask_urls(text: str) -> str:
    """Return a text without the credentials of the URLs in it."""
    return Masker(url_credentials([text]))(text)


class Masker:
    """A callable that replaces secrets in a text with ``***``, including their encoded forms."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        forms = {form for secret in secrets for form in _printed_forms(secret)}
        ordered = sorted((f for f in forms if len(f) >= SHORTEST_SECRET), key=len, reverse=True)
        # The length of the longest masked string, in characters.
        self.longest = len(ordered[0]) if ordered else 0
        self._pattern = re.compile("|".join(map(re.escape, ordered))) if ordered else None

    def __call__(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._pattern else text


def _printed_forms(secret: str) -> Iterator[str]:
    """Yield the forms in which a secret may be printed: raw, escaped, encoded or in parts."""
    if len(secret) < SHORTEST_SECRET:
        return
    raw = secret.encode(errors="replace")
    yield from (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(raw, safe=""))
    yield from (quote(raw), quote_plus(raw))
    for name, escaped in JSON_FIELD.findall(secret):
        if may_be_secret(name, escaped):  # Such as the private_key of a service account.
            yield escaped
            with suppress(ValueError):
                yield from _printed_forms(json.loads(f'"{escaped}"', strict=False))
    yield base64.b64encode(raw).decode()
    yield from (line.strip() for line in secret.splitlines())
