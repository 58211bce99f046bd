"""A short, masked description of a call's arguments, by which the tab tells tasks apart."""

from __future__ import annotations

import inspect
import itertools
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from airflow.providers.common.compat.sdk import redact

from airflow_provider_kinetic.core.config.data import Data, location_text
from airflow_provider_kinetic.core.packaging.call import Call

MAX_ARGUMENTS = 40
_MAX_LENGTH = 60
_PLAIN = (str, int, float, type(None))


def describe(call: Call) -> dict[str, str]:
    """Return text for each argument that is plain data. A dict's items count as arguments."""
    named = _command_arguments(call.args[0]) if call.command else _function_arguments(call)
    texts = itertools.islice(_texts(named), MAX_ARGUMENTS)
    return {name[:_MAX_LENGTH]: _shortened(text) for name, text in texts}


def _function_arguments(call: Call) -> dict[str, Any]:
    try:
        return inspect.signature(call.function).bind_partial(*call.args, **call.kwargs).arguments
    except (TypeError, ValueError):
        return dict(call.kwargs)


def _command_arguments(words: list[Any]) -> dict[str, Any]:
    """Name each word after its flag, as in ``--lr 0.1`` or ``lr=0.1``, or else by its position."""
    named = {}
    for position, (before, word) in enumerate(itertools.pairwise(words), 1):
        if isinstance(word, str) and "=" in word:
            name, _, word = word.partition("=")
        elif isinstance(before, str) and before.startswith("-") and "=" not in before:
            name = before
        else:
            name = f"${position}"
        named[name.lstrip("-").replace("-", "_")] = word
    return named


def _texts(named: Mapping[Any, Any], depth: int = 0) -> Iterator[tuple[str, str]]:
    for name, value in itertools.islice(named.items(), MAX_ARGUMENTS):
        if isinstance(value, Data):
            value = location_text(value.source)
        if isinstance(value, Mapping) and depth < 2:
            for inner, text in _texts(value, depth + 1):
                yield f"{name}.{inner}", str(redact(text, str(name)))
        elif isinstance(value, _PLAIN):
            yield str(name), str(redact(str(value), str(name)))
        elif isinstance(value, list | tuple) and all(isinstance(v, _PLAIN) for v in value[:6]):
            # Masked before it is cut short, or the start of a secret would show.
            yield str(name), reprlib.repr(redact(list(value[:7]), str(name)))


def _shortened(text: str) -> str:
    """Cut out the middle, as paths differ at their end."""
    half = _MAX_LENGTH // 2
    return text if len(text) <= _MAX_LENGTH else f"{text[: half - 1]}…{text[-half:]}"
