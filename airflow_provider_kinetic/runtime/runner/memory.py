"""Asking the kernel whether it killed a process of this job for memory."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def oom_kills() -> int:
    counters = _read("memory.events") or _read("memory/memory.oom_control")
    match = re.search(r"^oom_kill (\d+)", counters, re.MULTILINE)
    return int(match.group(1)) if match else 0


def describe_limit() -> str | None:
    limit = (_read("memory.max") or _read("memory/memory.limit_in_bytes")).strip()
    if not limit.isdigit() or int(limit) >= 2**60:
        return None
    mebibytes = int(limit) // 2**20
    size = f"{mebibytes}Mi" if mebibytes % 1024 else f"{mebibytes // 1024}Gi"
    return f"its memory limit of {size}"


def _read(name: str) -> str:
    with suppress(OSError):
        return (_CGROUPS / name).read_text()
    return ""
