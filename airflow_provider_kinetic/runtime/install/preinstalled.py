"""Telling quickly, with no installer and no network, that an image meets the requirements."""

from __future__ import annotations

import importlib.metadata
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from airflow_provider_kinetic.runtime.install.installer import HASH

if TYPE_CHECKING:
    from packaging.requirements import Requirement

# In the bootstrap zip, where it cannot hide the function's own version.
VENDOR_FOLDER = "vendor"


def is_satisfied(requirements: Iterable[str], constraints: Iterable[str]) -> bool:
    """Look at what the lines and their extras name. In any doubt, the installer decides."""
    lines = list(requirements)
    if any(line.startswith(("--requirement", "--constraint")) for line in lines):
        return False
    vendored = f"{sys.path[0]}/{VENDOR_FOLDER}"
    sys.path.insert(0, vendored)
    try:
        seen: set[str] = set()
        return all(_is_met(wanted, seen) for wanted in _applying(lines)) and all(
            (version := _version(limit)) is None or limit.specifier.contains(version, True)
            for limit in _applying(constraints)
        )
    except (ValueError, KeyError):
        return False
    finally:
        sys.path.remove(vendored)


def _applying(lines: Iterable[str], extra: str = "") -> list[Requirement]:
    from packaging.requirements import Requirement

    parsed = (Requirement(HASH.sub("", t)) for t in lines if t[0] != "-")
    return [each for each in parsed if not each.marker or each.marker.evaluate({"extra": extra})]


def _version(requirement: Requirement) -> str | None:
    try:
        return importlib.metadata.version(requirement.name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _is_met(wanted: Requirement, seen: set[str]) -> bool:
    if str(wanted) in seen:
        return True
    seen.add(str(wanted))
    if wanted.url or not (version := _version(wanted)):
        return False
    declared = importlib.metadata.requires(wanted.name) if wanted.extras else None
    optional = [line for line in declared or () if "extra" in line.partition(";")[2]]
    return wanted.specifier.contains(version, True) and all(
        _is_met(needed, seen) for extra in wanted.extras for needed in _applying(optional, extra)
    )
