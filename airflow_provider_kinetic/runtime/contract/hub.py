"""Data sets of the Hugging Face Hub, as inputs."""

from __future__ import annotations

import re
from urllib.parse import parse_qsl, unquote

from airflow_provider_kinetic.exceptions import ConfigurationError

_URI = re.compile(
    r"hf://(?:datasets/)?(?P<path>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>[^/?]+))?/?"
    r"(?:\?(?P<query>.*))?"
)
# From a URI's parameters to those of load_dataset.
_PARAMETERS = {"split": "split", "config_name": "name", "revision": "revision"}


def is_data_set(uri: str) -> bool:
    return uri.startswith("hf://")


def arguments(uri: str) -> dict[str, str]:
    example = "write it like 'hf://owner/name?split=train&config_name=en&revision=main'"
    if not (match := _URI.fullmatch(uri)):
        raise ConfigurationError(f"Data({uri[:200]!r}) does not name a data set; {example}.")
    found = {name: unquote(match[name]) for name in ("path", "revision") if match[name]}
    # A plus joins splits, and is no space.
    for name, value in parse_qsl((match["query"] or "").replace("+", "%2B"), True):
        if name not in _PARAMETERS or not value:
            raise ConfigurationError(f"Data({uri[:200]!r}) cannot take {name}={value}; {example}.")
        found[_PARAMETERS[name]] = value
    return found
