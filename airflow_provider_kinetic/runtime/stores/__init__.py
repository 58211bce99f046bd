"""Durable storage for a job's files."""

from __future__ import annotations

import re
from pathlib import Path

from airflow_provider_kinetic.runtime.contract.store import Meter, Store
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore
from airflow_provider_kinetic.runtime.stores.gcs.client import CloudStorage
from airflow_provider_kinetic.runtime.stores.gcs.store import BucketStore

__all__ = ["CloudStorage", "Meter", "Store", "is_bucket_uri", "open_bucket", "open_store"]

_BUCKET_URI = re.compile(r"gs://([a-z0-9][a-z0-9._-]{1,220}[a-z0-9])(?:/([^\r\n]*))?")


def is_bucket_uri(uri: str) -> bool:
    return _BUCKET_URI.fullmatch(uri) is not None


def open_bucket(uri: str, service: CloudStorage) -> tuple[BucketStore, str]:
    """Return the bucket of a ``gs://`` URI, and the name in it without a final slash."""
    bucket, _, name = uri.removeprefix("gs://").partition("/")
    return BucketStore(service, bucket, ""), name.rstrip("/")


def open_store(uri: str, service: CloudStorage | None = None) -> Store:
    if match := _BUCKET_URI.fullmatch(uri):
        return BucketStore(service or CloudStorage(), match[1], (match[2] or "").rstrip("/"))
    return DirectoryStore(Path(uri))
