"""Durable storage for a job's files."""

from __future__ import annotations

import re
from pathlib import Path

from airflow_provider_kinetic.runtime.contract.store import Meter, Store
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore
from airflow_provider_kinetic.runtime.stores.gcs.client import GcsClient
from airflow_provider_kinetic.runtime.stores.gcs.store import GcsStore

__all__ = ["GcsClient", "Meter", "Store", "is_bucket_uri", "open_bucket", "open_store"]

_BUCKET_URI = re.compile(r"gs://([a-z0-9][a-z0-9._-]{1,220}[a-z0-9])(?:/([^\r\n]*))?")


def is_bucket_uri(uri: str) -> bool:
    return _BUCKET_URI.fullmatch(uri) is not None


def open_bucket(uri: str, service: GcsClient) -> tuple[GcsStore, str]:
    """Return the bucket of a ``gs://`` URI, and the name in it without a final slash."""
    bucket, _, name = uri.removeprefix("gs://").partition("/")
    return GcsStore(service, bucket, ""), name.rstrip("/")


def open_store(uri: str, service: GcsClient | None = None) -> Store:
    if match := _BUCKET_URI.fullmatch(uri):
        return GcsStore(service or GcsClient(), match[1], (match[2] or "").rstrip("/"))
    return DirectoryStore(Path(uri))
