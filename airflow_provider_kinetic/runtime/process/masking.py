"""Keeping secrets out of logs and errors."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
# Masking a value such as "1" would wreck the log and hide nothing.
SHORTEST_SECRET = 4
SENSITIVE_NAME = re.compile("(?i)KEY(?!WORD)|TOKEN(?!I[SZ])|SECRET|PASSW(OR)?D|CREDENTIAL")
_JSON_FIELD = re.compile(r'"([\w.-]+)"\s*:\s*("(?:[^"\\]|\\.)+")')
_URL_CREDENTIAL = re.compile(r"://(?:[^/\s:@]*:)?([^/\s@]+)@")
SECRET_PARAMETER = r"[?&][\w.-]*(?i:token|sig|key|secret|password|credential|auth)[\w.-]*="


def url_credentials(texts: Iterable[str]) -> list[str]:
    """Return the password or lone token of every URL in the texts, and any in its query."""
    urls = " ".join(text for text in texts if "://" in text)
    found = _URL_CREDENTIAL.findall(urls) + re.findall(rf"{SECRET_PARAMETER}([^&#\s]+)", urls)
    return [*found, *map(unquote, found)]


class Masker:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        forms = {form for secret in secrets for form in _forms(secret)}
        ordered = sorted((f for f in forms if len(f) >= SHORTEST_SECRET), key=len, reverse=True)
        self.longest = len(ordered[0]) if ordered else 0
        self._pattern = re.compile("|".join(map(re.escape, ordered))) if ordered else None

    def __call__(self, text: str) -> str:
        return self._pattern.sub(MASK, text) if self._pattern else text


def _forms(secret: str) -> Iterator[str]:
    """Yield the secret as programs tend to print it."""
    if len(secret) < SHORTEST_SECRET:
        return
    raw = secret.encode(errors="replace")
    yield from (secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(raw, safe=""))
    yield from (quote(raw), quote_plus(raw))
    for name, quoted in _JSON_FIELD.findall(secret):
        if SENSITIVE_NAME.search(name):  # Such as the private_key of a service account.
            yield quoted[1:-1]
            with suppress(ValueError):
                yield from _forms(json.loads(quoted, strict=False))
    yield base64.b64encode(raw).decode()
    yield from (line.strip() for line in secret.splitlines())
