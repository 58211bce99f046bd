"""Checking whether an image's installed packages already meet the requirements.

An installer cannot do this check, as the image may have no uv and no index to fetch it from.
"""

from __future__ import annotations

import importlib.metadata
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from airflow_provider_kinetic.runtime.install.installer import HASH

if TYPE_CHECKING:
    from packaging.requirements import Requirement

# The bootstrap zip's folder for ``packaging``, kept apart so as not to shadow the user's copy.
VENDOR_FOLDER = "vendor"


def is_satisfied(requirements: Iterable[str], constraints: Iterable[str]) -> bool:
    """Return whether the listed packages and their extras are installed at allowed versions.

    Other dependencies are not checked. In doubt this returns False, and the installer decides.
    """
    lines = list(requirements)
    if any(line.startswith(("--requirement", "--constraint")) for line in lines):
        return False
    vendored = f"{sys.path[0]}/{VENDOR_FOLDER}"
    sys.path.insert(0, vendored)
    try:
        for constraint in _applicable(constraints):
            version = _installed_version(constraint)
            if version is not None and not constraint.specifier.contains(version, prereleases=True):
                return False
        return _all_met(lines, set())
    except (ValueError, KeyError, ImportError):
        return False
    finally:
        sys.path.remove(vendored)


def _applicable(lines: Iterable[str], extra: str = "") -> list[Requirement]:
    """Parse the requirements among ``lines``, and keep those whose markers apply here."""
    from packaging.requirements import Requirement

    parsed = (Requirement(HASH.sub("", line)) for line in lines if not line.startswith("-"))
    return [req for req in parsed if not req.marker or req.marker.evaluate({"extra": extra})]


def _installed_version(requirement: Requirement) -> str | None:
    try:
        return importlib.metadata.version(requirement.name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _all_met(lines: Iterable[str], checked: set[str], extra: str = "") -> bool:
    """Return whether each line is met, with its extras. ``checked`` breaks cycles of extras."""
    for req in _applicable(lines, extra):
        if str(req) in checked:
            continue
        checked.add(str(req))
        version = _installed_version(req)
        if req.url or not version or not req.specifier.contains(version, prereleases=True):
            return False
        declared = importlib.metadata.requires(req.name) if req.extras else None
        optional = [line for line in declared or () if "extra" in line.partition(";")[2]]
        if not all(_all_met(optional, checked, name) for name in req.extras):
            return False
    return True
