"""A job's stored log, as one file or a page at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from airflow_provider_kinetic.core.monitor.log_relay import host_prefix
from airflow_provider_kinetic.core.monitor.progress import host_numbers
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, first_line
from airflow_provider_kinetic.ui.lookup import FoundJob, is_inside

# A page ends with the chunk that takes it to either limit.
_PAGE_CHUNKS, _PAGE_BYTES = 64, 2**18
_READERS = 8


def whole(found: FoundJob) -> Iterator[str]:
    """Yield the log of each attempt and host in turn, one stored chunk at a time."""
    files = found.files
    for attempt in range(1, found.record.attempt + 1):
        if found.record.attempt > 1:
            yield f"--- Attempt {attempt} ---\n"
        record = files.record(attempt) or found.record
        for host in host_numbers(files, record):
            for key in _chunks(files, attempt, host):
                lines = files.log_lines(key)
                yield "".join(f"{host_prefix(host, record)}{line}\n" for line in lines)


def page(
    files: JobFiles, attempt: int, host: int | None, start: int | None, end: int | None
) -> dict[str, Any]:
    """Return the lines from chunk number ``start``, or else up to ``end``, or else the last."""
    record = files.record(attempt)
    hosts = host_numbers(files, record) if record else []
    host = min(hosts, default=0) if host is None else host
    sizes = _chunks(files, attempt, host)
    keys = list(sizes)
    nearest = (keys[:end][::-1] if start is None else keys[start:])[:_PAGE_CHUNKS]
    totals = itertools.accumulate(map(sizes.__getitem__, nearest), initial=0)
    shown = sorted(key for key, total in zip(nearest, totals, strict=False) if total < _PAGE_BYTES)
    with ThreadPoolExecutor(_READERS) as pool:
        lines = list(itertools.chain(*pool.map(files.log_lines, shown)))
    first, number = (keys.index(shown[0]), first_line(shown[0])) if shown else (0, 1)
    places = {"start": first, "end": first + len(shown), "chunks": len(keys)}
    return places | {"host": host, "hosts": hosts, "first_line": number, "lines": lines}


def _chunks(files: JobFiles, attempt: int, host: int) -> dict[str, int]:
    sizes = files.log_chunks(attempt, host)
    return {key: size for key, size in sizes.items() if is_inside(files.store, key)}
