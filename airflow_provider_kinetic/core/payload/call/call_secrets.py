"""Taking the secrets out of a pickled call, so that they travel in the launch and not the store.

Wherever a secret's bytes occur in the pickle, the name of a variable takes their place. The job has
that variable, and puts the bytes back before it unpickles. So even a string that is taken for a
secret by mistake arrives as it was.
"""

from __future__ import annotations

import inspect
import itertools
import pickle
import re
import types
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from airflow_provider_kinetic.core.config.env_vars import MAX_VALUE_BYTES
from airflow_provider_kinetic.runtime.contract import secrets
from airflow_provider_kinetic.runtime.contract.protocol import CALL_SECRET_PREFIX

# A Kubernetes Secret holds 1 MiB, so what only may be a secret gets a part of that.
_MOST_SECRETS = 500
_LONGEST_DOUBTFUL = 512
# A longer list is data, and no command line.
_MOST_WORDS = 500
# As a shell has them: a flag with its value, or a variable.
_OPTION = re.compile(r"""(?<![\w-])(--[\w.-]+[ =]|[A-Z_\d]+=)["']?([^\s"'-][^\s"']*)""")
# As Hydra and libpq have them.
_ASSIGNMENT = re.compile(r"(?<![\w.-])([\w.-]+)=([^\s;]+)")
_PRIVATE_KEY = re.compile(r"PRIVATE KEY-----\s([^-]+)")
# In a URL's place for a secret: a field of a format string, or the end of a literal before a "+".
# A rerun would ask for it, if the code is a notebook's and so not in the store.
_FILLED_IN = re.compile(r"""(\$?\{+[^{}]*\}+|%s|%\(\w+\)s)($|["'])|["']\+""")
_SCHEME = re.compile(r"^(Bearer|Basic|Token) ")

# A value, and the name that holds it.
Field = tuple[str, str]


@dataclass(frozen=True)
class StoredCall:
    """A pickled call without its secrets, and the variables that hold them."""

    payload: bytes = field(repr=False)
    variables: dict[str, str] = field(repr=False)
    # The names of those to mask in the log.
    masked: list[str]
    # For each variable, a name by which a person knows its value.
    labels: dict[str, str]


def find(function: Callable[..., Any], args: Sequence[Any], pickler: pickle.Pickler) -> list[Field]:
    """Return what may be a secret in a call that a pickler has written."""
    # The memo has every string, container and function in the pickle.
    pickled = (obj for _, obj in pickler.memo.copy().values())
    named: dict[str, Any] = {}
    with suppress(TypeError, ValueError):  # Some built-in functions have no signature.
        named = inspect.signature(function).bind_partial(*args).arguments
    fields = (
        (name, text)
        for each in itertools.chain([named], pickled)
        for name, value in _named_values(each)
        if isinstance(name, str) and secrets.SENSITIVE_NAME.search(name) and "=" not in name
        for text in _texts(value)
    )
    return [
        (name, value)
        for name, value in secrets.secrets_among(fields)
        if len(value) <= _LONGEST_DOUBTFUL or secrets.is_secret(name, value)
    ][:_MOST_SECRETS]


def take_out(
    payload: bytes, found: Iterable[Field], environ: Mapping[str, str], known: Iterable[str]
) -> StoredCall:
    """Replace the secrets in a pickle with the names of new variables.

    :param found: What ``find`` has returned.
    :param environ: Variables, of which the call may hold a secret one under any name.
    :param known: Values that are secret whatever holds them, such as those that Airflow masks.
    """
    fields = [*found, *secrets.secrets_among([*environ.items(), *_as_passwords(known)])]
    masked = {value for name, value in fields if secrets.is_safe_to_mask(name, value)}
    prefix = f"{CALL_SECRET_PREFIX}{uuid.uuid4().hex}"
    variables: dict[str, str] = {}
    # The longest first, as one may be a part of another.
    for value in sorted({value for _, value in fields}, key=lambda value: (-len(value), value)):
        raw = value.encode(errors="replace")
        fits_a_variable = len(raw) <= MAX_VALUE_BYTES and b"\0" not in raw
        if fits_a_variable and raw in payload:
            name = f"{prefix}_{len(variables):04}"
            payload, variables[name] = payload.replace(raw, name.encode()), raw.decode()
    # A name that the stored pickle does not show may itself be a secret.
    holders = {
        value: name
        for name, value in reversed(fields)
        if value in variables.values()
        and (name in environ or name.encode(errors="replace") in payload)
    }
    return StoredCall(
        payload,
        variables,
        masked=[name for name, value in variables.items() if value in masked],
        labels={name: holders.get(value, "secret") for name, value in variables.items()},
    )


def _as_passwords(values: Iterable[str]) -> Iterator[Field]:
    return ((f"{number} password", value) for number, value in enumerate(values))


def _named_values(obj: object) -> Iterable[tuple[object, object]]:
    """Return what an object holds under names. An instance's attributes are pickled as a dict."""
    if isinstance(obj, str):
        return _fields_in(obj)
    if type(obj) is dict and "_val" in obj and hasattr(obj.get("_metadata"), "key"):
        return [(obj["_metadata"].key, obj["_val"])]  # A value of an OmegaConf config.
    if isinstance(obj, dict):
        return dict.items(obj)
    if isinstance(obj, types.FunctionType):
        return _captured_by(obj)
    if isinstance(obj, tuple) and hasattr(obj, "_fields"):
        return zip(obj._fields, obj, strict=False)
    if type(obj) in (tuple, list) and isinstance(obj, Sequence) and len(obj) <= _MOST_WORDS:
        # A flag and its value, a header, or the arguments with which the job binds a global.
        return itertools.pairwise(obj)
    return ()


def _captured_by(function: types.FunctionType) -> Iterator[tuple[str, object]]:
    """Yield a function's defaults, and the variables of the functions around it."""
    code = function.__code__
    parameters = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(parameters, reversed(function.__defaults__ or ()), strict=False)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not bound yet.
            yield name, cell.cell_contents


def _fields_in(text: str) -> Iterator[Field]:
    """Yield the named parts of a URL, a private key, JSON or a line of a shell."""
    if "://" in text:
        yield from (each for each in secrets.url_fields(text) if not _FILLED_IN.match(each[1]))
    if not secrets.SENSITIVE_NAME.search(text):
        return
    yield from (("private_key", body) for body in _PRIVATE_KEY.findall(text))
    yield from secrets.JSON_FIELD.findall(text)
    yield from ((name[:-1], value) for name, value in _OPTION.findall(text))
    if "\n" not in text:  # In the source of a DAG file, these are keyword arguments.
        yield from _ASSIGNMENT.findall(text)


def _texts(value: object) -> Iterator[str]:
    """Yield a value if it is text, or else the texts that it holds directly."""
    held: Iterable[object] = [value]
    if isinstance(value, dict | list | tuple):
        held = value.values() if isinstance(value, dict) else value
    for item in itertools.islice(held, _MOST_WORDS):
        if isinstance(item, bytes) and len(item) <= MAX_VALUE_BYTES:
            yield item.decode(errors="replace")
        elif isinstance(item, str):
            yield _SCHEME.sub("", item)
