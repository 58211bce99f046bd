"""Reads the container's memory use, limits and OOM kill count from cgroup v2 or v1."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def oom_kills() -> int:
    """Return how many processes the kernel has killed for lack of memory, or 0 if unknown."""
    counters = _read("memory.events") or _read("memory/memory.oom_control")
    match = re.search(r"^oom_kill (\d+)", counters, re.MULTILINE)
    return int(match.group(1)) if match else 0


def memory_limit() -> int | None:
    """Return the limit in bytes, or None if there is none."""
    limit = (_read("memory.max") or _read("memory/memory.limit_in_bytes")).strip()
    return int(limit) if limit.isdigit() and int(limit) < 2**60 else None


def describe_limit() -> str | None:
    """Return a phrase such as "its memory limit of 4Gi", or None if there is no limit."""
    if (limit := memory_limit()) is None:
        return None
    mebibytes = limit // 2**20
    size = f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"
    return f"its memory limit of {size}"


def memory_used() -> int | None:
    """Return the bytes in use, or None if unknown.

    The cache of files is left out: it grows to the limit, and the kernel drops it when needed.
    """
    counters = _read("memory.stat") or _read("memory/memory.stat")
    sizes = re.findall(r"^(?:anon|rss|shmem) (\d+)", counters, re.MULTILINE)
    return sum(map(int, sizes)) if sizes else None


def _read(name: str) -> str:
    with suppress(OSError):
        return (_CGROUPS / name).read_text()
    return ""
