"""A call's arguments by name, as a short text for each leaf, without secrets."""

from __future__ import annotations

import datetime
import enum
import hashlib
import inspect
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

from airflow_provider_kinetic.core.config.data import Data, location_text
from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.core.payload.call import plain_data, reducers
from airflow_provider_kinetic.core.payload.call.packing import Call, CommandCall
from airflow_provider_kinetic.runtime.contract.secrets import is_secret, may_be_secret
from airflow_provider_kinetic.runtime.process.masking import MASK
from airflow_provider_kinetic.runtime.user.shards import Shards

# Of one argument, so many leaves are shown, and so many are looked at.
_MOST_SHOWN = 200
_MOST_READ = 10_000
_MAX_DEPTH = 10
_MAX_LENGTH = 500
# Stands in the text of a value that cannot be told from another of its kind.
NOT_RECORDED = "not recorded"

# A value that holds no others, and its path, such as "config.layers[0]".
Leaf = tuple[str, Any]
Mask = Callable[[str], str]


def named(call: Call, *, with_defaults: bool = False) -> dict[str, Any]:
    """Return a call's arguments by the names of its parameters or flags."""
    if isinstance(call, CommandCall):
        return _named_words(call.words)
    try:
        bound = inspect.signature(call.function).bind_partial(*call.args, **call.kwargs)
    except (TypeError, ValueError):
        return {"args": call.args, **call.kwargs}
    if with_defaults:
        bound.apply_defaults()
    return bound.arguments


def _named_words(words: Sequence[Any]) -> dict[str, Any]:
    """Name each word after its flag, as in ``--lr 0.1`` or ``lr=0.1``, or else by its position."""
    found = {}
    for position, (before, word) in enumerate(itertools.pairwise(words), 1):
        if _is_flag(word):
            name, word = word, "yes"  # The next word replaces this, if it is a value.
        elif _is_flag(before) and may_be_secret(before, str(word)):
            name = before  # A secret may have "=" in it, and must not become a name.
        elif isinstance(word, str) and re.match(r"[\w.+-]+=", word):
            name, _, word = word.partition("=")
        else:
            name = before if _is_flag(before) else f"word {position}"
        found[name.lstrip("-").replace("-", "_")] = word
    return found


def _is_flag(word: object) -> bool:
    return isinstance(word, str) and bool(re.fullmatch(r"--?[a-zA-Z][\w.-]*", word))


def flatten(name: str, value: object, fetched: Mapping[int, Any]) -> list[Leaf]:
    """Return the leaves of one argument, up to a limit.

    :param fetched: The pickler's values of lazy XComs, so that Airflow is not asked again.
    """

    def walk(path: str, value: Any, depth: int) -> Iterator[Leaf]:
        if reducers.is_lazy_xcom(value) and id(value) in fetched:
            _, (_, (value,)) = fetched[id(value)]
        if isinstance(value, Shards):
            yield path, value
            if path_in(value.source) is None:
                yield from walk(path, value.source, depth + 1)
            return
        parts = []
        with suppress(Exception):  # An object of the user's may raise anything.
            parts = _parts(value) if depth < _MAX_DEPTH else []
        for step, part in parts:
            yield from walk(path + step, part, depth + 1)
        if not parts:
            yield path, value

    return list(itertools.islice(walk(name, value, 0), _MOST_READ))


def path_in(value: object) -> str | None:
    """Return the text of a string or a path. Unlike ``location_text``, it probes no other value."""
    is_path = isinstance(value, str | os.PathLike) or hasattr(type(value), "conn_id")
    return location_text(value) if is_path else None


def _parts(value: Any) -> list[Leaf]:
    """Return what a container or an object holds, each with the step that leads to it."""
    if (omegaconf := sys.modules.get("omegaconf")) and omegaconf.OmegaConf.is_config(value):
        value = omegaconf.OmegaConf.to_container(value)  # To read an item would resolve it.
    items: Iterable[tuple[object, object]]
    if isinstance(value, Data | enum.Enum | type | ModuleType) or inspect.isroutine(value):
        return []
    if path_in(value) is not None:
        return []
    if isinstance(value, dict):
        items = dict.items(value)
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        items = zip(value._fields, value, strict=False)
    elif isinstance(value, list | tuple | set | frozenset):
        ordered = value if isinstance(value, list | tuple) else sorted(value, key=_text)
        return [(f"[{index}]", item) for index, item in enumerate(ordered[:_MOST_READ])]
    else:
        fields = getattr(type(value), "__dataclass_fields__", ())
        state = {name: getattr(value, name, None) for name in fields} or vars(value)
        names = fields or [name for name in state if not name.startswith("_")]
        public = [(f".{name}", state[name]) for name in names]
        return [("", type(value)), *public] if public else []
    first = itertools.islice(items, _MOST_READ)
    return [(f".{key}" if isinstance(key, str) else f"[{_text(key)}]", item) for key, item in first]


def describe(name: str, found: Sequence[Leaf], mask: Mask) -> dict[str, str]:
    """Return a text for each of an argument's first leaves, and one digest for the others."""
    texts = [
        (name + mask(path[len(name) :]), MASK if _is_secret(path, value) else _text(value, mask))
        for path, value in found
    ]
    shown, rest = dict(texts[:_MOST_SHOWN]), texts[_MOST_SHOWN:]
    if rest:
        beyond = f", and any others {NOT_RECORDED}" if len(found) == _MOST_READ else ""
        shown[f"{name}[…]"] = f"<{len(rest)} more values, sha256 {digest(rest)[:12]}{beyond}>"
    return shown


def masked_words(words: Sequence[Any], mask: Mask) -> list[Any]:
    """Return a command's words without the secrets among them."""
    masked = []
    for before, word in itertools.pairwise(["", *words]):
        name, _, value = word.partition("=") if isinstance(word, str) else ("", "", "")
        if _is_flag(before) and not _is_flag(word) and _is_secret(before, word):
            masked.append(MASK)
        elif value and re.fullmatch(r"[\w.+-]+", name) and _is_secret(name, value):
            masked.append(f"{name}={MASK}")
        else:
            masked.append(mask(word) if isinstance(word, str) else word)
    return masked


def as_text(words: Sequence[Any], mask: Mask) -> list[str]:
    return [word if isinstance(word, str) else _text(word, mask) for word in words]


def is_setting(text: str) -> bool:
    """Return whether a text is a switch's value, which Airflow may mask for its name alone."""
    return text.lower() in ("", "true", "false", "yes", "no", "none")


def _is_secret(path: str, value: object) -> bool:
    if not isinstance(value, str | bytes | int) or isinstance(value, bool):
        return False
    # A number is a secret only under a password's name, unlike num_key_value_heads.
    if isinstance(value, int) or value.isdigit():
        return is_secret(path, "any text")
    return may_be_secret(path, str(value)) and not is_setting(str(value))


def _text(value: Any, mask: Mask = str) -> str:
    """Return a leaf as text. It calls no ``repr`` of the user's, which could show anything."""
    kind = type(value).__name__
    if isinstance(value, Data):
        return f"Data({_text(value.source, mask)})"
    if isinstance(value, Shards):
        is_list = path_in(value.source) is None
        return f"Shards({'[…]' if is_list else ', '.join(_text(each, mask) for each in value)})"
    if isinstance(value, enum.Enum):
        return f"{kind}.{value.name}"
    if (text := path_in(value)) is not None:
        text = mask(text)  # Before it is cut short, or the start of a secret would show.
        whole = f"… <{len(text)} characters, sha256 {digest(text)[:12]}>"
        return json.dumps(text[:_MAX_LENGTH], ensure_ascii=False) + whole * (
            len(text) > _MAX_LENGTH
        )
    if inspect.isclass(value) or inspect.isroutine(value):
        return f"<{getattr(value, '__name__', kind)}>"
    with suppress(TypeError, ValueError, BufferError, NotImplementedError):  # Bytes, or an array.
        view = memoryview(value)
        if view.ndim == 0:
            return str(view.tolist())
        content = hashlib.sha256(view if view.c_contiguous else view.tobytes()).hexdigest()
        return f"<{kind} of shape {view.shape}, sha256 {content[:12]}>"
    is_empty = type(value) in (dict, list, tuple, set) and not value
    with suppress(ValueError):  # A huge integer has no text.
        if is_empty or plain_data.is_scalar(value) or isinstance(value, datetime.date):
            return mask(str(value))
    return f"<{kind}, {NOT_RECORDED}>"
