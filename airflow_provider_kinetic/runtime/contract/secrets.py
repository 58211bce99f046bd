"""Recognising secrets: by the name that holds a value, inside a text, and in a file.

An answer masks a value, holds a file back, or moves a string from the pickled call to the launch.
It never changes what a job computes.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import unquote

# In characters. Masking "1" would garble a log and hide nothing.
SHORTEST_SECRET = 4
# A shorter secret may occur inside ordinary words, which would be masked too.
SAFE_LENGTH = 8
# A name with more values than this is a column of data, like "token" in a tagged corpus.
_MOST_VALUES = 20

SENSITIVE_NAME = re.compile(
    "(?i)KEY(?!WORD)|TOKEN(?!I[SZ])|SECRET|PASS(W(OR)?D|PHRASE)|CREDENTIAL|AUTHORIZATION"
)
_SPECIAL_TOKEN = re.compile(r"(?i)(\b|_)(pad|bos|eos|unk|cls|sep|mask)_?token")
# The endings of names that hold a secret whatever it looks like, and of those that often hold none.
_PASSWORD_NAME = re.compile(
    r"""(?ix)
    ( pass(w(or)?d|phrase) | authorization
    | (api|access|secret|private) [_-]? key
    | (api|access|auth|bearer|hf|hub|refresh|session) [_-]? token
    | (api|app|client) [_-]? secret
    ) $"""
)
_TOKEN_NAME = re.compile("(?i)(token|secret)$")
_SETTING = re.compile(r"(?i)true|false|none|null|\d{1,7}")
# Values that no tokenizer has as a word, and parts of a value that no person would make up.
_NO_WORD = re.compile(r"(?a)(?=.*[a-zA-Z])(?=.*\d|.{24})[\w.~+/=:-]{12,}")
_RANDOM_PART = re.compile(r"[a-zA-Z\d]{20}")

# Matches the start of a URL query parameter that probably holds a secret, up to its "=".
SECRET_PARAMETER = r"[?&][\w.-]*(?i:token|sig|key|secret|password|credential|auth)[\w.-]*="
_URL_LOGIN = re.compile(r"://([^/\s:@]*:)?([^/\s@]+)@")
_URL_WITH_PASSWORD = re.compile(r'://[^/\s:@"]*:[^/\s@"]+@')
_WEB_URL = re.compile(r"""https?://[^/\s"']+(/[^\s"'?#]*)""")
_INDEX_OPTION = re.compile(r"(?i)(index(.url)?|find.links|^-[if])\W+$")
_INDEX_ADDRESS = re.compile(r"pypi|/(simple|python)(/|$)")
_PATH_PART = re.compile(r"(?<=/)[\w-]{16,}(?=/|$)", re.ASCII)
_WORD = re.compile(r"[A-Z]?[a-z]{3,}|[_-]")
JSON_FIELD = re.compile(r'"([\w.-]+)"\s*:\s*"((?:[^"\\]|\\.)+)"')
# A line of YAML, TOML or INI.
_SETTING_LINE = re.compile(
    r"""(?mx) ^ [ \t-]* ([\w.-]+) [ \t]* [:=] [ \t]*
    ["']? ([^\s"'!&*] [^\s"']*) ["']? [ \t]* (?: [ \t]\# .* )? \r? $"""
)
# Stand-ins for a value. One with a default, such as ${PASSWORD:-hunter2}, may hold the real thing.
_PLACEHOLDER = re.compile(
    r"""
      \$\{ (?:(?:oc\.)?env:)? [\w.]+ (?::?[-?])? \}  # A shell, Compose and OmegaConf
    | \$\( \w+ \)                                    # Kubernetes and Make
    | \$ (?: [A-Z_][A-Z0-9_]* | \w*pass\w* ) \b
    | \$? \{\{ [^{}@\n]{1,200} \}\}                  # Jinja and Helm
    | \{ [\w.]* \} | %\( \w+ \)s | %s                # Python
    | % [A-Z_]{3,} %                                 # Windows
    | < [\w /|-]+ > | \[ [\w-]+ \] | \*{3,}          # Documentation, and a tokenizer's tokens
    """,
    re.VERBOSE,
)
# What settings have in place of a value: a lookup, a path, a variable's name, a blank to fill in.
_NO_LITERAL = re.compile(r".*(\$\{|\s|environ).*|[~.#]/.*|[A-Z_]+|\W+|(?i:x+|your.*)")
# A translation, as in {"password": "Passwort"}.
_LABEL = re.compile(r"[A-Z][a-z]+|\D{0,30}[^\x00-\x7f]\D{0,30}")

_BYTES_READ = 2**20
_PRIVATE_FILES = (
    *(".env*", "*.env", "*.pem", "*.key", "*.p12", "*.pfx", "*.keytab", "id_rsa*", "id_ed25519*"),
    *("*credential*", "*secret*", "*password*", "token", "token.*", "kaggle.json", "*kubeconfig*"),
    *("airflow.cfg", "airflow.db*", ".*rc", ".*token", ".pgpass", ".boto", ".s3cfg", ".my.cnf"),
)
_SETTINGS_SUFFIXES = {".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".properties"}
_KUBECONFIG = re.compile(r"""(?m)(^|")kind"?: *["']?Config\b""")
_REFRESH_TOKEN = re.compile(r""""refresh_token"\]?\s*[:=]\s*(["'][^"'\s]|(?!null)[A-Za-z]|\d+/)""")


def may_be_secret(name: str, value: str) -> bool:
    """Return whether a value has a secret's name, and is no setting like ``MAX_TOKENS=4096``."""
    if not SENSITIVE_NAME.search(name) or _SPECIAL_TOKEN.search(name):
        return False
    is_setting = _SETTING.fullmatch(value) or _PLACEHOLDER.fullmatch(value)
    return not (is_setting and "token" in name.lower())


def is_secret(name: str, value: str) -> bool:
    """Return whether a value is surely a password or a token, and not, say, a ``sort_key``."""
    if not may_be_secret(name, value) or _SETTING.fullmatch(value) or _PLACEHOLDER.fullmatch(value):
        return False
    if _TOKEN_NAME.search(name) and _NO_WORD.fullmatch(value):
        return True
    return len(value) >= SHORTEST_SECRET and bool(_PASSWORD_NAME.search(name))


def is_safe_to_mask(name: str, value: str) -> bool:
    """Return whether what may be a secret can be masked without hiding ordinary text."""
    return len(value) >= SAFE_LENGTH and (
        is_secret(name, value) or bool(_RANDOM_PART.search(value))
    )


def secrets_in_dotenv(text: str) -> list[str]:
    """Return the values of a ``.env`` file that are to be masked."""
    fields = re.findall(r"""(?m)^\s*(?:export\s+)?(\w+)\s*=\s*["']?([^\s"']+)""", text)
    named = [value for name, value in secrets_among(fields) if is_safe_to_mask(name, value)]
    return [*named, *url_credentials([text])]


def secrets_among(fields: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Return the names and values that may be secrets, the sure ones first."""
    groups = defaultdict(set)
    for name, value in fields:
        if len(value) >= SHORTEST_SECRET and may_be_secret(name, value):
            groups[not is_secret(name, value), name].add(value)
    return [
        (name, value)
        for (_, name), values in sorted(groups.items())
        if len(values) <= _MOST_VALUES
        for value in sorted(values)
    ]


def url_fields(text: str) -> list[tuple[str, str]]:
    """Return the passwords, tokens and secret query values of the URLs in a text."""
    logins = _URL_LOGIN.findall(text)
    fields = [("URL password" if user else "URL token", value) for user, value in logins]
    parameters = re.findall(rf"{SECRET_PARAMETER}([^&#\s]+)", text)
    return fields + [("URL token", value) for value in (*parameters, *index_tokens(text))]


def index_tokens(text: str) -> list[str]:
    """Return the tokens in the paths of package indexes' URLs, as Cloudsmith and Gemfury give.

    In any other URL, a random part is as likely to be the id of a public file.
    """
    tokens = []
    for url in _WEB_URL.finditer(text):
        before = text[max(url.start() - 20, 0) : url.start()].rpartition("\n")[2]
        if _INDEX_OPTION.search(before) or _INDEX_ADDRESS.search(url[0]):
            for part in _PATH_PART.finditer(path := url[1]):
                if path[: part.start()].endswith(("/t/", "/auth/")) or _is_random(part[0]):
                    tokens.append(part[0])
    return tokens


def _is_random(name: str) -> bool:
    """Return whether a name has both cases, and is not mostly words."""
    in_words = sum(map(len, _WORD.findall(name)))
    return name not in (name.lower(), name.upper()) and in_words < 0.75 * len(name)


def url_credentials(texts: Iterable[str]) -> list[str]:
    """Return the secrets of all URLs in the texts, both as written and percent-decoded."""
    values = [value for text in texts if "://" in text for _, value in url_fields(text)]
    return [*values, *map(unquote, values)]


def may_hold_credentials(path: Path) -> bool:
    """Return whether a file other than Python source looks private, by its name or its content."""
    if path.suffix == ".py":
        return False
    if any(fnmatchcase(path.name.lower(), name) for name in _PRIVATE_FILES):
        return True
    with path.open("rb") as file:
        content = file.read(_BYTES_READ)
    if holds_credentials(content):
        return True
    return path.suffix.lower() in _SETTINGS_SUFFIXES and _sets_a_secret(_as_text(content))


def holds_credentials(content: bytes) -> bool:
    """Return whether text is a kubeconfig, or has a private key, a refresh token or a login URL."""
    text = _as_text(content)
    if "PRIVATE KEY-----" in text or ("clusters" in text and _KUBECONFIG.search(text)):
        return True
    if "://" not in text and "refresh_token" not in text:
        return False  # This is many times faster than the patterns.
    text = _PLACEHOLDER.sub("", text)
    has_login = _URL_WITH_PASSWORD.search(text) or index_tokens(text)
    return bool(has_login or _REFRESH_TOKEN.search(text))


def _sets_a_secret(text: str) -> bool:
    if not SENSITIVE_NAME.search(text):
        return False
    in_json = [field for field in JSON_FIELD.findall(text) if not _LABEL.fullmatch(field[1])]
    fields = secrets_among([*in_json, *_SETTING_LINE.findall(text)])
    return any(is_secret(*field) and not _NO_LITERAL.fullmatch(field[1]) for field in fields)


def _as_text(content: bytes) -> str:
    # UTF-16 has NULs between the letters.
    return content.replace(b"\0", b"").decode(errors="ignore").removeprefix("\ufeff")
