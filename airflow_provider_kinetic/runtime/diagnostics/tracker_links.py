"""Finds the addresses of MLflow and Weights & Biases runs in a job's output."""

from __future__ import annotations

import re

# The most links that are kept for a host.
MAX_LINKS = 10

_SERVER = r"https?://[\w.-]{1,253}(?::\d{1,5})?"
_SEGMENT = r"/[\w.%~-]{1,200}"
_TRACKERS = {
    "MLflow": rf"{_SERVER}(?:{_SEGMENT}){{0,6}}(?:/#)?/experiments/\d{{1,20}}/runs/[0-9a-f]{{32}}",
    "Weights & Biases": rf"{_SERVER}{_SEGMENT}{_SEGMENT}/runs/[\w-]{{1,128}}",
}


def find(line: str) -> list[str]:
    """Return the links in a line of output."""
    if "/runs/" not in line:
        return []
    links = re.findall(_TRACKERS["MLflow"], line, re.ASCII)
    # A server of one's own has any name, but the client starts its lines with "wandb:".
    if not links and "wandb" in line:
        return re.findall(_TRACKERS["Weights & Biases"], line, re.ASCII)
    return links


def tracker_of(link: str) -> str | None:
    """Return the name of the tracker that a link leads to, or None if it is no such link."""
    matching = (name for name, form in _TRACKERS.items() if re.fullmatch(form, link, re.ASCII))
    return next(matching, None)
