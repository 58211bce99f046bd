"""Uploading and downloading one large object in parts, over several connections."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.runtime.contract.retry import Unavailable
from airflow_provider_kinetic.runtime.contract.store import Meter

# The size of one part, in bytes.
PART_BYTES = 8 * 2**20
# An object of at least this many bytes is transferred in parts.
LARGE_BYTES = 64 * 2**20
# The transfer manager's pool, with one connection for each thread.
_POOL = {"worker_type": "thread", "max_workers": 8}
# Cloud Storage's limit on the parts of one upload.
_MAX_PARTS = 10_000
# Each connection holds a part in memory, so only one large object is transferred at a time.
_transfer_lock = threading.Lock()


def upload(
    blob: Any, source: Path, content_type: str, meter: Meter | None, options: Mapping[str, Any]
) -> bool:
    """Upload a file in parts, and return whether that was possible.

    Emulators and some IAM roles do not allow multipart uploads.
    """
    from google.cloud.storage import transfer_manager
    from google.cloud.storage.exceptions import InvalidResponse

    part_bytes = max(PART_BYTES, source.stat().st_size // _MAX_PARTS + 1)
    try:
        with _metered(blob, meter or Meter(), part_bytes):
            transfer_manager.upload_chunks_concurrently(
                str(source), blob, content_type, part_bytes, **_POOL, **options
            )
    except InvalidResponse as error:
        if (status := error.response.status_code) in (408, 429, 500, 502, 503, 504):
            raise Unavailable(f"Cloud Storage is unavailable (status {status}).") from None
        return False
    return True


def download(blob: Any, target: Path, meter: Meter, options: Mapping[str, Any]) -> bool:
    """Download an object in parts, and return whether that was possible.

    An object that the service decompresses as it sends cannot be read in ranges.
    """
    from google.cloud.storage import transfer_manager

    blob.reload(**options)
    if blob.content_encoding:
        return False
    download_options = dict(options)
    # Without this option, which needs version 3.2 of the library, a part is read 8 KiB at a time.
    if "single_shot_download" in inspect.signature(blob.download_to_file).parameters:
        download_options["single_shot_download"] = True
    with _metered(blob, meter, PART_BYTES):
        transfer_manager.download_chunks_concurrently(
            blob, str(target), PART_BYTES, download_options, **_POOL
        )
    return True


@contextmanager
def _metered(blob: Any, meter: Meter, part_bytes: int) -> Iterator[None]:
    """Hold the transfer lock, and add each finished part to ``meter``.

    Google's transfer manager reports no progress, so this counts its HTTP responses.
    """

    def count_part(response: Any, **_: object) -> None:
        if response.status_code == HTTPStatus.PARTIAL_CONTENT or "partNumber=" in response.url:
            meter.moved += part_bytes

    with _transfer_lock:
        meter.moved = 0
        hooks = blob.client._http.hooks["response"]
        hooks.append(count_part)
        try:
            yield
        finally:
            hooks.remove(count_part)
