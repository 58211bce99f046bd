"""A short, masked description of a call's arguments, by which the tab tells tasks apart."""

from __future__ import annotations

import inspect
import itertools
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from airflow.providers.common.compat.sdk import redact

from airflow_provider_kinetic.core.config.data import Data, location_text
from airflow_provider_kinetic.core.packaging.call import Call, CommandCall, FunctionCall
from airflow_provider_kinetic.operators.context_values import PLAIN_KEYS
from airflow_provider_kinetic.runtime.contract.secrets import may_be_secret

MAX_ARGUMENTS = 40
_MAX_LENGTH = 60
_PLAIN = (str, int, float, type(None))


def describe(call: Call) -> dict[str, str]:
    """Return text for each argument that is plain data. A dict's items count as arguments."""
    if isinstance(call, CommandCall):
        named = _command_arguments(call.words)
    else:
        named = _function_arguments(call)
    texts = itertools.islice(_texts(named), MAX_ARGUMENTS)
    return {str(redact(name))[:_MAX_LENGTH]: _shortened(text) for name, text in texts}


def _function_arguments(call: FunctionCall) -> dict[str, Any]:
    # The context's dates and ids differ in every run, and say nothing about the model.
    kwargs = {k: v for k, v in call.kwargs.items() if k == "params" or k not in PLAIN_KEYS}
    try:
        return inspect.signature(call.function).bind_partial(*call.args, **kwargs).arguments
    except (TypeError, ValueError):
        return kwargs


def _command_arguments(words: Sequence[Any]) -> dict[str, Any]:
    """Name each word after its flag, as in ``--lr 0.1`` or ``lr=0.1``, or else by its position."""
    named = {}
    for position, (before, word) in enumerate(itertools.pairwise(words), 1):
        if _is_flag(word):
            name, word = word, "yes"  # The next word replaces this, if it is a value.
        elif _is_flag(before) and may_be_secret(before, str(word)):
            name = before  # A secret may have "=" in it, and must not become a name.
        elif isinstance(word, str) and re.match(r"[\w.+-]+=", word):
            name, _, word = word.partition("=")
        else:
            name = before if _is_flag(before) else f"word {position}"
        named[name.lstrip("-").replace("-", "_")] = word
    return named


def _is_flag(word: object) -> bool:
    return isinstance(word, str) and bool(re.fullmatch(r"--?[a-zA-Z][\w.-]*", word))


def _texts(named: Mapping[Any, Any], depth: int = 0) -> Iterator[tuple[str, str]]:
    for name, value in itertools.islice(named.items(), MAX_ARGUMENTS):
        if isinstance(value, Data):
            value = location_text(value.source)
        if isinstance(value, Mapping) and depth < 2:
            for inner, text in _texts(value, depth + 1):
                yield f"{name}.{inner}", _masked(text, str(name))
        elif isinstance(value, _PLAIN):
            yield str(name), _masked(str(value), str(name))
        elif isinstance(value, list | tuple) and all(isinstance(v, _PLAIN) for v in value[:6]):
            # Masked before it is cut short, or the start of a secret would show.
            yield str(name), reprlib.repr(redact(list(value[:7]), str(name)))


def _masked(text: str, name: str) -> str:
    """Mask as Airflow does, but keep settings like max_tokens, which it takes for secrets."""
    if text in ("true", "false"):  # Airflow masks the value of TOKENIZERS_PARALLELISM everywhere.
        return text
    if not may_be_secret(name, text):
        name = name.lower().replace("token", "")
    return str(redact(text, name))


def _shortened(text: str) -> str:
    """Cut out the middle, as paths differ at their end."""
    half = _MAX_LENGTH // 2
    return text if len(text) <= _MAX_LENGTH else f"{text[: half - 1]}…{text[-half:]}"
