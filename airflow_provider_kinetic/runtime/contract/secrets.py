"""Recognising files that may hold credentials, which are neither sent nor saved by default."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from pathlib import Path

_BYTES_READ = 2**20
_NAMES = (
    *(".env*", "*.env", "*.pem", "*.key", "*.p12", "*.pfx", "*.keytab", "id_rsa*", "id_ed25519*"),
    *("*credential*", "*secret*", "*password*", "token", "token.*", "kaggle.json", "*kubeconfig*"),
    *("airflow.cfg", "airflow.db*"),
)
# Stand-ins for a value. One with a default, such as ${PASSWORD:-hunter2}, may hold the real thing.
_PLACEHOLDER = re.compile(
    rb"""
      \$\{ (?:(?:oc\.)?env:)? [\w.]+ (?::?[-?])? \}  # A shell, Compose and OmegaConf
    | \$\( \w+ \)                                    # Kubernetes and Make
    | \$ (?: [A-Z_][A-Z0-9_]* | \w*pass\w* ) \b
    | \$? \{\{ [^{}@\n]{1,200} \}\}                  # Jinja and Helm
    | \{ [\w.]* \} | %\( \w+ \)s | %s                # Python
    | % [A-Z_]{3,} %                                 # Windows
    | < [\w -]+ > | \[ [\w-]+ \] | \*{3,}            # Documentation
    """,
    re.VERBOSE,
)
_CREDENTIAL = re.compile(
    rb"""
      PRIVATE\ KEY-----
    | "refresh_token" \]? \s* [:=] \s* (?: ["'][^"'\s] | (?!null)[A-Za-z] | \d+/ )
    | :// [^/\s:@"]* : [^/\s@"]+ @
    """,
    re.VERBOSE,
)


def may_hold_credentials(path: Path) -> bool:
    """Return whether a file other than Python source looks private, by its name or its content."""
    if path.suffix == ".py":
        return False
    if any(fnmatchcase(path.name.lower(), name) for name in _NAMES):
        return True
    with path.open("rb") as file:
        return holds_credentials(file.read(_BYTES_READ))


def holds_credentials(text: bytes) -> bool:
    """Return whether some text has a private key, a refresh token or a URL with a password."""
    text = text.replace(b"\0", b"")  # UTF-16 has NULs between the letters.
    if not any(sign in text for sign in (b"://", b"PRIVATE KEY", b"refresh_token")):
        return False  # This is many times faster than the patterns.
    return bool(_CREDENTIAL.search(_PLACEHOLDER.sub(b"", text)))
