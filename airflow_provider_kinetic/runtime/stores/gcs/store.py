"""A store in a Cloud Storage bucket."""

from __future__ import annotations

import functools
import mimetypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, Unavailable, may_retry
from airflow_provider_kinetic.runtime.contract.store import Meter, ObjectInfo, Store
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore
from airflow_provider_kinetic.runtime.stores.gcs import multipart
from airflow_provider_kinetic.runtime.stores.gcs.client import GcsClient
from airflow_provider_kinetic.runtime.stores.gcs.small import SMALL_BYTES

# The client retries a call this long. Longer outages are the caller's to ride out.
RETRY_SECONDS = 10.0
# For a call whose failure would undo much work: a part of a large file, or a page of a listing.
LONG_RETRY_SECONDS = 300.0
_CONNECT_AND_READ_SECONDS = (10, 60)
_TEMPORARY_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class _Missing(ConfigurationError):
    """Cloud Storage answers alike for a missing object and a missing bucket."""


@dataclass(frozen=True)
class GcsStore:
    service: GcsClient
    bucket: str
    prefix: str

    @property
    def uri(self) -> str:
        return f"gs://{self.bucket}/{self.prefix}".rstrip("/")

    def read(self, key: str) -> bytes | None:
        with suppress(_Missing), self._calling("read") as options:
            return bytes(self._blob(key).download_as_bytes(**options))
        return None

    def exists(self, key: str) -> bool:
        with self._calling("read") as options:
            return bool(self._blob(key).exists(**options))

    def write(self, key: str, data: bytes) -> None:
        with self._calling("write") as options:
            self._blob(key).upload_from_string(data, _content_type(key), **options)

    def create(self, key: str, data: bytes) -> bool:
        if self.exists(key):  # Emulators ignore the precondition.
            return False
        with self._calling("write") as options, self._unless_taken(key):
            blob = self._blob(key)
            blob.upload_from_string(data, _content_type(key), if_generation_match=0, **options)
            return True
        return False

    def describe(self, key: str) -> ObjectInfo | None:
        with suppress(_Missing), self._calling("read") as options:
            (blob := self._blob(key)).reload(**options)
            return ObjectInfo(key, int(blob.size), blob.time_created.timestamp())
        return None

    def list(self, folder: str, limit: int | None = None) -> dict[str, int]:
        return {found.key: found.size for found in self._listing(folder, limit, patient=False)}

    def scan(self, folder: str) -> Iterator[ObjectInfo]:
        """Yield the objects in a folder in the order of their keys, holding one page at a time."""
        return self._listing(folder, None, patient=True)

    def folders(self, folder: str, *, with_empty: bool = False) -> set[str]:
        prefix = self._name(f"{folder}/")
        with self._calling("list") as options:
            found = self.service.client.list_blobs(
                self.bucket, prefix=prefix, delimiter="/", **options
            )
            return {name[len(prefix) : -1] for page in found.pages for name in page.prefixes}

    def renew(self, key: str) -> None:
        """Copy an object onto itself in the service, so that a lifecycle rule takes it for new."""
        self.copy(key, self, key, replace=True)

    def copy(
        self, key: str, source: Store, source_key: str, *, replace: bool, meter: Meter | None = None
    ) -> bool:
        if isinstance(source, GcsStore):
            return self._rewrite(key, source, source_key, replace)
        assert isinstance(source, DirectoryStore)
        if replace:
            self.upload(key, source.root / source_key, meter)
            return True
        # An upload in parts takes no precondition.
        with self._calling("write") as options, self._unless_taken(key):
            blob, path = self._blob(key), source.root / source_key
            blob.chunk_size = multipart.PART_BYTES
            blob.upload_from_filename(path, _content_type(key), if_generation_match=0, **options)
            return True
        return False

    def make_folder(self, key: str) -> None:
        self.write(f"{key}/", b"")

    def remove_empty_folders(self, key: str) -> None:
        self.delete(f"{key}/")

    def upload(self, key: str, source: Path, meter: Meter | None = None) -> None:
        with source.open("rb") as file:
            size, kind = os.fstat(file.fileno()).st_size, _content_type(key)
            with self._calling("write", patient=size >= multipart.LARGE_BYTES) as options:
                if size <= SMALL_BYTES:
                    if self.service.short_cut.upload(
                        self.bucket, self._name(key), file.read(size), kind
                    ):
                        return
                    file.seek(0)
                blob = self._blob(key)
                if size < multipart.LARGE_BYTES or not multipart.upload(
                    blob, source, kind, meter, options
                ):
                    blob.chunk_size = multipart.PART_BYTES
                    blob.upload_from_file(file, size=size, content_type=kind, **options)

    def download(self, key: str, target: Path, meter: Meter | None = None) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        large = meter if meter and meter.size >= multipart.LARGE_BYTES else None
        try:
            with self._calling("read", patient=bool(large)) as options:
                if (
                    meter
                    and meter.size <= SMALL_BYTES
                    and (data := self._read_small(key)) is not None
                ):
                    target.write_bytes(data)
                elif not (large and multipart.download(self._blob(key), target, large, options)):
                    with target.open("wb") as file:
                        self._blob(key).download_to_file(file, **options)
        except _Missing:
            raise KineticError(f"{self.uri}/{key} is gone from the store.") from None

    def delete(self, key: str) -> None:
        with suppress(_Missing), self._calling("delete from") as options:
            self._blob(key).delete(**options)

    def _rewrite(self, key: str, source: GcsStore, source_key: str, replace: bool) -> bool:
        """Copy inside the service, which takes several calls for a large object."""
        blob, original, token = self._blob(key), source._blob(source_key), None
        blob.content_type = _content_type(key)
        condition = {} if replace else {"if_generation_match": 0}
        try:
            with self._calling("write") as options, self._unless_taken(key):
                while token := blob.rewrite(original, token, **condition, **options)[0]:
                    pass
                return True
        except _Missing:
            if source.exists(source_key):
                raise
            raise KineticError(f"{source.uri}/{source_key} is gone from the store.") from None
        return False

    @contextmanager
    def _unless_taken(self, key: str) -> Iterator[None]:
        """Swallow the 412 that says the object exists. A bucket's settings can cause others."""
        from google.api_core.exceptions import PreconditionFailed

        try:
            yield
        except PreconditionFailed:
            if self.describe(key) is None:
                raise

    def _read_small(self, key: str) -> bytes | None:
        return self.service.short_cut.download(self.bucket, self._name(key))

    def _listing(self, folder: str, limit: int | None, *, patient: bool) -> Iterator[ObjectInfo]:
        with self._calling("list", patient=patient) as options:
            blobs = self.service.client.list_blobs(
                self.bucket,
                prefix=self._name(f"{folder}/" if folder else ""),
                max_results=limit,
                fields="items(name,size,timeCreated),nextPageToken",
                **options,
            )
            blobs.item_to_value = lambda _, item: item  # A Blob takes long to make.
            for item in blobs:
                created_at = datetime.fromisoformat(item["timeCreated"]).timestamp()
                yield ObjectInfo(
                    item["name"].removeprefix(self._name("")), int(item["size"]), created_at
                )

    def _name(self, key: str) -> str:
        return f"{self.prefix}/{key}" if self.prefix else key

    def _blob(self, key: str) -> Any:
        return self.service.client.bucket(self.bucket).blob(self._name(key))

    @contextmanager
    def _calling(self, verb: str, *, patient: bool = False) -> Iterator[dict[str, Any]]:
        """Yield the options for a call, and turn what it raises into our errors."""
        import requests
        from google.api_core import exceptions as api
        from google.auth import exceptions as auth
        from google.cloud.storage.exceptions import DataCorruption

        retry = _retry(LONG_RETRY_SECONDS if patient else RETRY_SECONDS)
        try:
            yield {"retry": retry, "timeout": _CONNECT_AND_READ_SECONDS}
        except api.NotFound:
            raise _Missing(
                f"The bucket gs://{self.bucket} does not exist; create it or correct its name."
            ) from None
        except (api.Forbidden, api.Unauthorized) as error:
            self.service.forget()
            raise AccessDenied(
                f"Cloud Storage refused to {verb} {self.uri} ({_brief(error)}); grant "
                "roles/storage.objectUser on the bucket to Airflow and the job's service account."
            ) from None
        except api.BadRequest as error:
            raise KineticError(f"Cannot {verb} {self.uri} ({_brief(error)}).") from None
        except api.PreconditionFailed as error:
            raise ConfigurationError(
                f"Cannot {verb} {self.uri} (412: {_brief(error)}); Workload Identity needs uniform "
                "bucket-level access, so run: gcloud storage buckets update "
                f"gs://{self.bucket} --uniform-bucket-level-access"
            ) from None
        except (auth.DefaultCredentialsError, auth.RefreshError) as error:
            self.service.forget()
            passing = getattr(error, "retryable", False) or isinstance(
                error.__cause__, auth.TransportError
            )
            raise (Unavailable if passing else AccessDenied)(
                f"There are no working Google credentials for {self.uri} ({_brief(error)}); set "
                "gcp_conn_id for Airflow, and Workload Identity for the job's service account."
            ) from None
        except (
            api.GoogleAPIError,
            auth.TransportError,
            requests.RequestException,
            ConnectionError,
            DataCorruption,
        ) as error:
            status = getattr(error, "code", None) or HTTPStatus.SERVICE_UNAVAILABLE
            if 400 <= status < 500 and status not in _TEMPORARY_STATUSES:
                raise ConfigurationError(
                    f"Cannot {verb} {self.uri} ({status:d}: {_brief(error)}); check the bucket's "
                    "settings and policies, or use another bucket."
                ) from None
            raise Unavailable(f"The store {self.uri} is unavailable ({_brief(error)}).") from None


@functools.cache
def _retry(seconds: float) -> Any:
    from google.cloud.storage.retry import DEFAULT_RETRY

    retry = DEFAULT_RETRY.with_timeout(seconds).with_delay(0.25, 2.0, 2.0)
    return retry.with_predicate(lambda error: may_retry() and DEFAULT_RETRY._predicate(error))


def _content_type(key: str) -> str:
    if key.endswith(".log"):
        return "text/plain; charset=utf-8"
    kind, encoding = mimetypes.guess_type(key)
    return kind if kind and not encoding else "application/octet-stream"


def _brief(error: BaseException) -> str:
    cause = getattr(error, "cause", None) or error
    return " ".join(str(getattr(cause, "message", cause)).split())[:300]
