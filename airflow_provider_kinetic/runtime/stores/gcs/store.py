"""The store implementation for Google Cloud Storage."""

from __future__ import annotations

import functools
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, Unavailable, may_retry
from airflow_provider_kinetic.runtime.contract.store import (
    Attributes,
    Meter,
    ObjectChanged,
    ObjectInfo,
    Store,
    gone_error,
)
from airflow_provider_kinetic.runtime.stores import scheduler
from airflow_provider_kinetic.runtime.stores.attributes import (
    TEMP_PREFIX,
    from_metadata,
    to_metadata,
)
from airflow_provider_kinetic.runtime.stores.directory import as_file
from airflow_provider_kinetic.runtime.stores.gcs import parts
from airflow_provider_kinetic.runtime.stores.gcs.client import GcsClient, brief, google_errors
from airflow_provider_kinetic.runtime.stores.local_files import content_type

# How long Google's client retries one request. The caller's retry policy covers longer outages.
RETRY_SECONDS = 10.0
# The same, where a failure would undo much work: a part of a large file, or a page of a listing.
LONG_RETRY_SECONDS = 300.0
_CONNECT_AND_READ_SECONDS = (10, 60)
_STREAM_BLOCK_BYTES = 8 * 2**20
# The response to a download through the JSON API has no metadata, so the listing must.
_LISTING_FIELDS = "items(name,size,timeCreated,md5Hash,generation,metadata),nextPageToken"
# Advice for error messages.
_IF_DENIED = "grant roles/storage.objectUser on the bucket to Airflow and the job's service account"
_IF_INVALID = "check the bucket's settings and policies, or use another bucket"
# How much of a file goes in one request, if it goes over one connection.
_CHUNK_BYTES = 8 * 2**20
# Google's client holds a file's bytes this many times while it sends them over one connection.
_UPLOAD_COPIES = 3


class _NotFound(ConfigurationError):
    """The object or its bucket does not exist. Cloud Storage gives the same error for both."""


@dataclass(frozen=True)
class GcsStore:
    """A store under a prefix of a bucket, through Google's client library."""

    client: GcsClient
    bucket: str
    prefix: str

    @property
    def uri(self) -> str:
        return f"gs://{self.bucket}/{self.prefix}".rstrip("/")

    def read(self, key: str) -> bytes | None:
        with suppress(_NotFound), self._request("read") as options:
            return bytes(self._blob(key).download_as_bytes(**options))
        return None

    def exists(self, key: str) -> bool:
        with self._request("read") as options:
            return bool(self._blob(key).exists(**options))

    def write(self, key: str, data: bytes) -> None:
        with self._request("write") as options:
            self._blob(key).upload_from_string(data, content_type(key), **options)

    def create(self, key: str, data: bytes) -> bool:
        if self.exists(key):  # Emulators ignore the precondition.
            return False
        with self._request("write") as options, self._suppress_exists(key):
            blob = self._blob(key)
            blob.upload_from_string(data, content_type(key), if_generation_match=0, **options)
            return True
        return False

    def describe(self, key: str) -> ObjectInfo | None:
        with suppress(_NotFound), self._request("read") as options:
            blob = self._blob(key)
            blob.reload(**options)
            created_at = blob.time_created.timestamp()
            version = blob.md5_hash or f"{blob.generation} {created_at}"
            attributes, generation = from_metadata(blob.metadata), str(blob.generation or "")
            return ObjectInfo(key, int(blob.size), created_at, version, attributes, generation)
        return None

    def list(self, folder: str, limit: int | None = None) -> dict[str, int]:
        return {info.key: info.size for info in self._listing(folder, limit, long_retry=False)}

    def scan(self, folder: str) -> Iterator[ObjectInfo]:
        return self._listing(folder, None, long_retry=True)

    def children(self, prefix: str) -> Iterator[tuple[str, int]]:
        start = self._object_name(prefix)
        with self._request("list") as options:
            blobs = self.client.get().list_blobs(
                self.bucket, prefix=start, delimiter="/", **options
            )
            for page in blobs.pages:
                sizes = {blob.name: blob.size for blob in page} | dict.fromkeys(page.prefixes, 0)
                for name, size in sorted(sizes.items()):
                    if name != start or name[-1] != "/":  # Not its placeholder.
                        yield name.removeprefix(self._object_name("")), size

    def folders(self, folder: str, *, with_empty: bool = False) -> set[str]:
        return {key.split("/")[-2] for key, _ in self.children(f"{folder}/") if key[-1] == "/"}

    def copy(
        self,
        key: str,
        source: Store,
        source_key: str,
        *,
        replace: bool,
        meter: Meter | None = None,
        attributes: Attributes | None = None,
    ) -> bool:
        if isinstance(source, GcsStore):
            return self._rewrite(key, source, source_key, replace, attributes)
        with as_file(source, source_key, meter) as path:
            if replace:
                self._upload(key, path, meter, attributes)
                return True
            if path.stat().st_size >= scheduler.LARGE_BYTES:
                return self._create_in_parts(key, path, meter, attributes)
            with (
                scheduler.turn(meter or Meter(), _upload_memory(path.stat().st_size)),
                self._request("write") as options,
                self._suppress_exists(key),
            ):
                blob = self._blob(key, attributes)
                blob.chunk_size = _CHUNK_BYTES
                blob.upload_from_filename(path, content_type(key), if_generation_match=0, **options)
                return True
        return False

    def make_folder(self, key: str, attributes: Attributes | None = None) -> None:
        with self._request("write") as options:
            blob = self._blob(f"{key}/", attributes)
            blob.upload_from_string(b"", content_type(blob.name), **options)

    def remove_empty_folders(self, key: str) -> None:
        self.delete(f"{key}/")

    def upload(self, key: str, source: Path, meter: Meter | None = None) -> None:
        self._upload(key, source, meter, None)

    def download(
        self, key: str, target: Path, meter: Meter | None = None, listed: ObjectInfo | None = None
    ) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        meter = meter or Meter()
        is_large = meter.size >= scheduler.LARGE_BYTES
        try:
            with self._request("read", long_retry=is_large) as options:
                if is_large and parts.download(self._version(key, listed), target, meter, options):
                    return
                with scheduler.turn(meter), target.open("wb") as file:
                    self._version(key, listed).download_to_file(file, **options)
        except _NotFound:
            raise ObjectChanged(f"{self.uri}/{key}") if listed else gone_error(self, key) from None

    def peek(self, listed: ObjectInfo) -> Attributes | None:
        # One permission, storage.objects.get, is for both the metadata and the content.
        return found.attributes if (found := self.find_version(listed)) else None

    def find_version(self, listed: ObjectInfo) -> ObjectInfo | None:
        if (now := self.describe(listed.key)) and now.version == listed.version:
            return now
        with self._request("read") as options:
            return listed if self._version(listed.key, listed).exists(**options) else None

    def stream(self, key: str) -> Iterator[bytes]:
        try:
            with self._request("read") as options:
                found = self._blob(key)
                found.reload(**options)
                # Each block is of the same generation, even if the object is replaced meanwhile.
                blob = found.bucket.blob(found.name, generation=found.generation)
                for start in range(0, found.size, _STREAM_BLOCK_BYTES):
                    end = min(start + _STREAM_BLOCK_BYTES, found.size) - 1
                    yield blob.download_as_bytes(
                        start=start, end=end, raw_download=True, checksum=None, **options
                    )
        except _NotFound:
            raise gone_error(self, key) from None

    def delete(self, key: str) -> None:
        with suppress(_NotFound), self._request("delete from") as options:
            self._blob(key).delete(**options)

    def _upload(
        self, key: str, source: Path, meter: Meter | None, attributes: Attributes | None
    ) -> None:
        size, media_type, meter = source.stat().st_size, content_type(key), meter or Meter()
        is_large = size >= scheduler.LARGE_BYTES
        with self._request("write", long_retry=is_large) as options:
            blob = self._blob(key, attributes)
            if is_large and parts.upload(blob, source, media_type, meter, options):
                return
            blob.chunk_size = _CHUNK_BYTES
            with scheduler.turn(meter, _upload_memory(size)), source.open("rb") as file:
                blob.upload_from_file(file, size=size, content_type=media_type, **options)

    def _create_in_parts(
        self, key: str, source: Path, meter: Meter | None, attributes: Attributes | None
    ) -> bool:
        """Upload under another name and copy, as a multipart upload accepts no precondition."""
        if self.exists(key):
            return False
        draft = posixpath.join(posixpath.dirname(key), f"{TEMP_PREFIX}{uuid.uuid4().hex}")
        self._upload(draft, source, meter, None)
        try:
            return self._rewrite(key, self, draft, False, attributes)
        finally:
            # A retention policy may forbid it, which is no reason to fail the job.
            with suppress(ConfigurationError), self._request("write", long_retry=True) as options:
                self._blob(draft).delete(**options)

    def _rewrite(
        self,
        key: str,
        source: GcsStore,
        source_key: str,
        replace: bool,
        attributes: Attributes | None,
    ) -> bool:
        """Copy an object within Cloud Storage. A large object takes several requests."""
        blob, source_blob = self._blob(key, attributes), source._blob(source_key)
        token = None
        blob.content_type = content_type(key)
        condition = {} if replace else {"if_generation_match": 0}
        try:
            with self._request("write") as options, self._suppress_exists(key):
                while token := blob.rewrite(source_blob, token, **condition, **options)[0]:
                    pass
                return True
        except _NotFound:
            if source.exists(source_key):
                raise
            raise gone_error(source, source_key) from None
        return False

    @contextmanager
    def _suppress_exists(self, key: str) -> Iterator[None]:
        """Suppress a 412 if the object exists. A bucket's settings can also cause a 412."""
        from google.api_core.exceptions import PreconditionFailed

        try:
            yield
        except PreconditionFailed:
            if self.describe(key) is None:
                raise

    def _listing(self, folder: str, limit: int | None, *, long_retry: bool) -> Iterator[ObjectInfo]:
        prefix = self._object_name(f"{folder}/" if folder else "")
        with self._request("list", long_retry=long_retry) as options:
            blobs = self.client.get().list_blobs(
                self.bucket, prefix=prefix, max_results=limit, fields=_LISTING_FIELDS, **options
            )
            blobs.item_to_value = lambda _, item: item  # Building a Blob for each is slow.
            for item in blobs:
                created_at = datetime.fromisoformat(item["timeCreated"]).timestamp()
                key = item["name"].removeprefix(self._object_name(""))
                # An object that was uploaded in parts has no hash.
                version = item.get("md5Hash") or f"{item.get('generation')} {created_at}"
                size, attributes = int(item["size"]), from_metadata(item.get("metadata"))
                generation = str(item.get("generation") or "")
                yield ObjectInfo(key, size, created_at, version, attributes, generation)

    def _object_name(self, key: str) -> str:
        return f"{self.prefix}/{key}" if self.prefix else key

    def _blob(self, key: str, attributes: Attributes | None = None) -> Any:
        blob = self.client.get().bucket(self.bucket).blob(self._object_name(key))
        if metadata := to_metadata(attributes):
            blob.metadata = metadata
        return blob

    def _version(self, key: str, listed: ObjectInfo | None) -> Any:
        generation = int(listed.generation) if listed and listed.generation else None
        bucket = self.client.get().bucket(self.bucket)
        return bucket.blob(self._object_name(key), generation=generation)

    @contextmanager
    def _request(self, verb: str, *, long_retry: bool = False) -> Iterator[dict[str, Any]]:
        """Yield the options for a call of Google's client, and translate its exceptions."""
        from google.api_core import exceptions as api
        from google.cloud.storage.exceptions import DataCorruption

        action = f"{verb} {self.uri}"
        retry = _client_retry(LONG_RETRY_SECONDS if long_retry else RETRY_SECONDS)
        try:
            with google_errors(action, if_denied=_IF_DENIED, if_invalid=_IF_INVALID):
                try:
                    yield {"retry": retry, "timeout": _CONNECT_AND_READ_SECONDS}
                except api.NotFound:
                    raise _NotFound(
                        f"The bucket gs://{self.bucket} does not exist; create it or correct its "
                        "name."
                    ) from None
                except api.BadRequest as error:
                    raise KineticError(f"Cannot {action} ({brief(error)}).") from None
                except api.PreconditionFailed as error:
                    raise ConfigurationError(
                        f"Cannot {action} (412: {brief(error)}); Workload Identity needs uniform "
                        "bucket-level access, so run: gcloud storage buckets update "
                        f"gs://{self.bucket} --uniform-bucket-level-access"
                    ) from None
        except DataCorruption as error:
            raise Unavailable(f"Cannot {action} ({brief(error)}).") from None
        except AccessDenied:
            self.client.reset()
            raise


@functools.cache
def _client_retry(seconds: float) -> Any:
    """Return the library's retry settings with this timeout. They obey ``stop_retrying_at``."""
    from google.cloud.storage.retry import DEFAULT_RETRY

    retry = DEFAULT_RETRY.with_timeout(seconds).with_delay(0.25, 2.0, 2.0)
    return retry.with_predicate(lambda error: may_retry() and DEFAULT_RETRY._predicate(error))


def _upload_memory(size: int) -> int:
    return _UPLOAD_COPIES * min(size, _CHUNK_BYTES)
