"""A short cut for small files, on which the client spends far longer than the service does.

It makes the client's own request, on the client's connections. Anything but a verified success is
left to the client to do again, with its retries and its errors.
"""

from __future__ import annotations

import base64
import json
import uuid
from typing import Any
from urllib.parse import quote

SMALL_BYTES = 2**20
_SECONDS = 30.0


class ShortCut:
    def __init__(self, client: Any) -> None:
        import requests

        self._session, self._url = client._http, client.api_endpoint.rstrip("/")
        self._pool = None
        session, adapter = self._session, self._session.get_adapter(self._url)
        is_plain = type(adapter) is requests.adapters.HTTPAdapter and not any(
            session.proxies.values()
        )
        if (
            is_plain
            and self._url.count("/") == 2
            and hasattr(adapter, "get_connection_with_tls_context")
        ):
            any_request = requests.Request("GET", self._url).prepare()
            self._pool = adapter.get_connection_with_tls_context(any_request, session.verify)
            adapter.cert_verify(self._pool, self._url, session.verify, None)

    def upload(self, bucket: str, name: str, data: bytes, content_type: str) -> bool:
        boundary = uuid.uuid4().hex
        described = json.dumps({"name": name, "crc32c": _checksum(data)})
        head = (
            f"--{boundary}\r\ncontent-type: application/json; charset=UTF-8\r\n\r\n{described}\r\n"
            f"--{boundary}\r\ncontent-type: {content_type}\r\n\r\n"
        )
        body = b"".join([head.encode(), data, f"\r\n--{boundary}--".encode()])
        headers = {"content-type": f'multipart/related; boundary="{boundary}"'}
        path = f"/upload/storage/v1/b/{bucket}/o?uploadType=multipart"
        return self._request("POST", path, headers, body) is not None

    def download(self, bucket: str, name: str) -> bytes | None:
        path = f"/download/storage/v1/b/{bucket}/o/{quote(name, safe='')}?alt=media"
        response = self._request("GET", path, {}, None)
        if response is not None and f"crc32c={_checksum(response.data)}" in response.headers.get(
            "x-goog-hash", ""
        ):
            return bytes(response.data)
        return None

    def _request(self, method: str, path: str, headers: dict[str, str], body: bytes | None) -> Any:
        if self._pool is None:
            return None
        session = self._session
        try:
            session.credentials.before_request(
                session._auth_request, method, self._url + path, headers
            )
            response = self._pool.urlopen(
                method, path, body, headers, retries=False, timeout=_SECONDS
            )
        except Exception:
            return None
        return response if response.status == 200 else None


def _checksum(data: bytes) -> str:
    import google_crc32c

    return base64.b64encode(google_crc32c.value(data).to_bytes(4)).decode()
