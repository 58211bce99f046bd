"""The connection to Cloud Storage. Google's client is imported on first use."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from airflow_provider_kinetic.runtime.stores.gcs.small import ShortCut

_CONNECTIONS = 32


class GcsClient:
    """One client for every bucket. Without credentials it uses the environment's."""

    def __init__(
        self, credentials: Callable[[], Any] = lambda: None, emulator: str | None = None
    ) -> None:
        self._credentials = credentials
        self._emulator = emulator
        self._lock = threading.Lock()
        self._client: Any = None

    @property
    def client(self) -> Any:
        with self._lock:
            self._client = self._client or self._connect()
            return self._client

    def forget(self) -> None:
        """Read the credentials again for the next call, as a refused key may have been replaced."""
        with self._lock:
            self._client = None
            vars(self).pop("short_cut", None)

    @functools.cached_property
    def short_cut(self) -> ShortCut:
        return ShortCut(self.client)

    def _connect(self) -> Any:
        from google.cloud.storage import Client
        from requests.adapters import HTTPAdapter

        emulator = os.environ.get("STORAGE_EMULATOR_HOST") or self._emulator
        client = Client(
            project=None,
            credentials=self._credentials(),
            client_options={"api_endpoint": emulator} if emulator else None,
            use_auth_w_custom_endpoint=not emulator,
        )
        session = client._http
        # Reading the environment for each request takes as long as all the rest of it.
        settings = session.merge_environment_settings(client.api_endpoint, {}, None, None, None)
        session.proxies, session.verify = settings["proxies"], settings["verify"]
        session.trust_env = False
        # The default pool of ten would drop connections under parallel transfers.
        adapter = session.get_adapter(client.api_endpoint)
        if isinstance(adapter, HTTPAdapter):
            adapter.init_poolmanager(_CONNECTIONS, _CONNECTIONS)
        return client
