"""Parses the name or resource path of a Compute Engine reservation."""

from __future__ import annotations

import re

_NAME = r"[a-zA-Z0-9](?:[\w.-]{0,61}[a-zA-Z0-9])?"
PATTERN = re.compile(
    rf"(?:projects/(?P<project>{_NAME})/reservations/)?(?P<name>{_NAME})"
    rf"(?:/reservationBlocks/(?P<blocks>{_NAME})"
    rf"(?:/reservationSubBlocks/(?P<subblocks>{_NAME}))?)?",
    re.ASCII,
)


def node_labels(reservation: str) -> dict[str, str]:
    """Return the labels that GKE gives the reservation's nodes."""
    match = PATTERN.fullmatch(reservation)
    assert match is not None
    parts = {part: value for part, value in match.groupdict().items() if value}
    return {f"cloud.google.com/reservation-{part}": value for part, value in parts.items()}
