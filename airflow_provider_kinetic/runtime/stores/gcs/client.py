"""The connection to Cloud Storage. Google's client is imported on first use."""

from __future__ import annotations

import importlib.util
import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

_CONNECTIONS = 32


class GcsClient:
    """A connection to Cloud Storage for any bucket. It defaults to the environment's login."""

    def __init__(
        self, credentials: Callable[[], Any] = lambda: None, emulator: str | None = None
    ) -> None:
        self._credentials = credentials
        self._emulator = emulator
        self._lock = threading.Lock()
        self._client: Any = None

    @staticmethod
    def is_installed() -> bool:
        """Return whether version 3 or later of Google's library is there, without importing it."""
        importlib.invalidate_caches()
        try:
            spec = importlib.util.find_spec("google.cloud")
        except ImportError:
            return False
        folders = spec.submodule_search_locations if spec else None
        # This module came with version 3.
        return any(Path(folder, "storage", "exceptions.py").exists() for folder in folders or ())

    def get(self) -> Any:
        """Return Google's ``Client``, which is made on first use."""
        with self._lock:
            self._client = self._client or self._connect()
            return self._client

    def reset(self) -> None:
        """Read the credentials again for the next call, as a denied key may have been replaced."""
        with self._lock:
            self._client = None

    def has_console(self) -> bool:
        return True

    def job_variables(self, given: Mapping[str, str], *, runs_on_worker: bool) -> dict[str, str]:
        return {}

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
