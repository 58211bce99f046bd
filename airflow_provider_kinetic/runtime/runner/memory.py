"""Reads the container's memory limit and OOM kill count from cgroup v2 or v1."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def oom_kills() -> int:
    """Return how many processes the kernel has killed for lack of memory, or 0 if unknown."""
    counters = _read_cgroup("memory.events") or _read_cgroup("memory/memory.oom_control")
    match = re.search(r"^oom_kill (\d+)", counters, re.MULTILINE)
    return int(match.group(1)) if match else 0


def describe_limit() -> str | None:
    """Return a phrase such as "its memory limit of 4Gi", or None if there is no limit."""
    limit = (_read_cgroup("memory.max") or _read_cgroup("memory/memory.limit_in_bytes")).strip()
    if not limit.isdigit() or int(limit) >= 2**60:
        return None
    mebibytes = int(limit) // 2**20
    size = f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"
    return f"its memory limit of {size}"


def _read_cgroup(name: str) -> str:
    with suppress(OSError):
        return (_CGROUPS / name).read_text()
    return ""
