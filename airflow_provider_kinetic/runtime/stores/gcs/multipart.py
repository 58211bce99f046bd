"""Moving one large object over several connections."""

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

PART_BYTES = 8 * 2**20
LARGE_BYTES = 64 * 2**20
_CONNECTIONS = 8
_MAX_PARTS = 10_000
# Each connection holds a part in memory, so large objects go one after another.
_one_at_a_time = threading.Lock()


def upload(
    blob: Any, source: Path, content_type: str, meter: Meter | None, options: Mapping[str, Any]
) -> bool:
    """Return False if the service takes no parts, as emulators and some roles do not."""
    from google.cloud.storage import transfer_manager
    from google.cloud.storage.exceptions import InvalidResponse

    part_bytes = max(PART_BYTES, source.stat().st_size // _MAX_PARTS + 1)
    try:
        with _metered(blob, meter or Meter(), part_bytes):
            transfer_manager.upload_chunks_concurrently(
                str(source),
                blob,
                content_type,
                part_bytes,
                worker_type=transfer_manager.THREAD,
                max_workers=_CONNECTIONS,
                **options,
            )
    except InvalidResponse as error:
        if (status := error.response.status_code) in (408, 429, 500, 502, 503, 504):
            raise Unavailable(f"Cloud Storage is unavailable (status {status}).") from None
        return False
    return True


def download(blob: Any, target: Path, meter: Meter, options: Mapping[str, Any]) -> bool:
    """Return False for an object that the service unpacks as it sends, which has no ranges."""
    from google.cloud.storage import transfer_manager

    blob.reload(**options)
    if blob.content_encoding:
        return False
    # Otherwise a part is read 8 KiB at a time. The option came with version 3.2.
    at_once = {"single_shot_download"} & inspect.signature(blob.download_to_file).parameters.keys()
    with _metered(blob, meter, PART_BYTES):
        transfer_manager.download_chunks_concurrently(
            blob,
            str(target),
            PART_BYTES,
            {**options, **dict.fromkeys(at_once, True)},
            worker_type=transfer_manager.THREAD,
            max_workers=_CONNECTIONS,
        )
    return True


@contextmanager
def _metered(blob: Any, meter: Meter, part_bytes: int) -> Iterator[None]:
    """The transfer manager tells of no progress, so its parts are counted as they are answered."""

    def count(response: Any, **_: object) -> None:
        if response.status_code == HTTPStatus.PARTIAL_CONTENT or "partNumber=" in response.url:
            meter.moved += part_bytes

    with _one_at_a_time:
        hooks, meter.moved = blob.client._http.hooks["response"], 0
        hooks.append(count)
        try:
            yield
        finally:
            hooks.remove(count)
