"""The version of each ``Data`` input, which changes whenever its content does."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from airflow_provider_kinetic.core.cache.values import NoReliableKey
from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.core.submit import input_scan, inputs
from airflow_provider_kinetic.core.submit.payload import Payload
from airflow_provider_kinetic.runtime.contract import hub
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, LogFn
from airflow_provider_kinetic.runtime.stores import Stores, is_bucket_uri

_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")


def version_of(data: Data, package: Payload, stores: Stores, log: LogFn) -> str:
    """Return a text for an input's names and contents. Where the input lies is no part of it."""
    if data.source is None:
        return ""
    origin = inputs.locate(data, package.request.call.base_dir, stores)
    if hub.is_data_set(origin):
        if not _COMMIT_HASH.fullmatch(hub.arguments(origin).get("revision", "")):
            raise NoReliableKey(f"{origin} may change, as its revision= is no commit's hash")
        return origin
    if not is_bucket_uri(origin):
        return input_scan.scan(Path(origin), package.scans, log).digest
    try:
        return _bucket_version(origin, stores)
    except AccessDenied:
        raise NoReliableKey(f"Airflow may not list {origin}, to see if it has changed") from None


def _bucket_version(uri: str, stores: Stores) -> str:
    bucket, name = stores.open_bucket(uri)
    single = bucket.describe(name) if name and not uri.endswith("/") else None
    parent, hasher = name.rpartition("/")[0], hashlib.sha256()
    for info in [single] if single else bucket.scan(name):
        hasher.update(f"{info.key.removeprefix(parent).lstrip('/')}\n".encode())
        hasher.update(f"{info.size} {info.version}\n".encode())
    return hasher.hexdigest()
