"""Parsing a connection's ``node_labels``: a name, or a map from accelerator name to selector."""

from __future__ import annotations

import re

from airflow_provider_kinetic.core.config import accelerators, option_rules
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.exceptions import ConfigurationError

NAMES = ("gke", "karpenter", "eks-auto", "nvidia")
# What a site has in place of a name, if the connection has a map.
CUSTOM = "map"
# For each key from ``key_of``, the values that each label may have.
Selectors = dict[str, dict[str, list[str]]]

_EXAMPLE = '{"gpu-l4": {"example.com/gpu": "l4"}}'
_LABEL_KEY = re.compile(r"([a-z0-9.-]{1,253}/)?[a-zA-Z0-9]([\w.-]{0,61}[a-zA-Z0-9])?", re.ASCII)


def key_of(hardware: Accelerator, *, with_count: bool = True) -> str:
    """Return an accelerator's key in a map, such as ``gpu-l4x2:spot``."""
    name = hardware.name
    if not with_count:
        name = name.removesuffix(f"x{hardware.chips_per_host}")
    return f"{name}:spot" if hardware.spot else name


def parse(value: object) -> tuple[str, Selectors]:
    """Return the name for the site, and a map's selectors. Raises ``ValueError``."""
    if isinstance(value, dict) and value:
        return CUSTOM, {_parse_key(name): _parse_selector(name, value[name]) for name in value}
    if isinstance(value, str) and value.lower() in NAMES:
        return value.lower(), {}
    nearest = option_rules.closest(value, NAMES) if isinstance(value, str) else None
    choices = repr(nearest) if nearest else f"one of {', '.join(NAMES)}, or a map like {_EXAMPLE}"
    raise ValueError(f"has {repr(value)[:80]} for node_labels; give {choices}")


def _parse_key(name: str) -> str:
    try:
        hardware = accelerators.parse(name)
    except ConfigurationError as error:
        raise ConfigurationError(f"node_labels has a key that is no accelerator: {error}") from None
    if hardware.kind == "tpu":
        raise ValueError(f"has {name!r} in node_labels, and TPUs need GKE's labels; leave it out")
    return key_of(hardware)


def _parse_selector(name: str, selector: object) -> dict[str, list[str]]:
    if not isinstance(selector, dict):
        raise ValueError(f"has no selector for {name!r} in node_labels; write it like {_EXAMPLE}")
    parsed = {}
    for label, given in selector.items():
        values = given if isinstance(given, list) else [given]
        if not (_LABEL_KEY.fullmatch(label) and values and all(map(_is_label_value, values))):
            raise ValueError(
                f"has {label[:80]!r}: {repr(given)[:80]} in node_labels; give a node's label, and "
                "its value or a list of values as text"
            )
        parsed[label] = values
    return parsed


def _is_label_value(value: object) -> bool:
    return value == "" or option_rules.LABEL.is_valid(value)
