"""The store implementation for Amazon S3 and compatible servers."""

from __future__ import annotations

import shutil
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.runtime.contract.retry import AccessDenied
from airflow_provider_kinetic.runtime.contract.store import (
    Attributes,
    Meter,
    ObjectInfo,
    Store,
    gone_error,
)
from airflow_provider_kinetic.runtime.stores.attributes import from_metadata, to_metadata
from airflow_provider_kinetic.runtime.stores.directory import as_file
from airflow_provider_kinetic.runtime.stores.local_files import content_type
from airflow_provider_kinetic.runtime.stores.s3.client import (
    NoSuchKey,
    PreconditionFailed,
    S3Client,
    s3_errors,
)

# An object of at least this many bytes is transferred in parts, over several connections.
LARGE_BYTES = 64 * 2**20
PART_BYTES = 16 * 2**20
# No bytes of a copy pass through this machine, so its parts can be larger.
COPY_PART_BYTES = 256 * 2**20
_BLOCK_BYTES = 2**20
_PARALLEL_PARTS = 8
# A download holds blocks in memory, so only one large object is downloaded at a time.
_download_lock = threading.Lock()


@dataclass(frozen=True)
class S3Store:
    """A store under a prefix of a bucket, through boto3."""

    client: S3Client
    bucket: str
    prefix: str

    @property
    def uri(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")

    def read(self, key: str) -> bytes | None:
        with suppress(NoSuchKey), self._request("read") as s3:
            return bytes(s3.get_object(**self._address(key))["Body"].read())
        return None

    def exists(self, key: str) -> bool:
        return self.describe(key) is not None

    def describe(self, key: str) -> ObjectInfo | None:
        with suppress(NoSuchKey), self._request("read") as s3:
            try:
                found = s3.head_object(**self._address(key))
            except s3.exceptions.ClientError as error:
                # The answer to HEAD has no body, so only a GET tells why it was refused.
                if error.response["Error"]["Code"] in ("400", "403"):
                    s3.get_object(**self._address(key))["Body"].close()
                raise
            return ObjectInfo(
                key,
                found["ContentLength"],
                found["LastModified"].timestamp(),
                found["ETag"],
                from_metadata(found.get("Metadata")),
            )
        return None

    def write(self, key: str, data: bytes) -> None:
        with self._request("write") as s3:
            s3.put_object(**self._address(key), Body=data, ContentType=content_type(key))

    def create(self, key: str, data: bytes) -> bool:
        with suppress(PreconditionFailed), self._request("write") as s3:
            fields = {"Body": data, "ContentType": content_type(key), "IfNoneMatch": "*"}
            s3.put_object(**self._address(key), **fields)
            return True
        return False

    def list(self, folder: str, limit: int | None = None) -> dict[str, int]:
        return {info.key: info.size for info in self._listing(folder, limit)}

    def scan(self, folder: str) -> Iterator[ObjectInfo]:
        return self._listing(folder, None)

    def folders(self, folder: str, *, with_empty: bool = False) -> set[str]:
        prefix = self._object_name(f"{folder}/")
        pages = self._pages(Prefix=prefix, Delimiter="/")
        found = (item for page in pages for item in page.get("CommonPrefixes", ()))
        return {item["Prefix"][len(prefix) : -1] for item in found}

    def make_folder(self, key: str, attributes: Attributes | None = None) -> None:
        with self._request("write") as s3:
            s3.put_object(**self._address(f"{key}/"), **_headers(f"{key}/", attributes))

    def remove_empty_folders(self, key: str) -> None:
        self.delete(f"{key}/")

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
        if not replace:  # The server checks too, but only after all bytes have been sent.
            with suppress(AccessDenied):
                if self.exists(key):
                    return False
        try:
            if isinstance(source, S3Store):
                self._copy_on_server(key, source, source_key, replace, meter or Meter(), attributes)
            else:
                with as_file(source, source_key, meter) as path:
                    self._upload(key, path, replace, meter or Meter(), attributes)
        except PreconditionFailed:
            if replace or not self.exists(key):  # The source changed during the copy.
                raise
            return False
        return True

    def upload(self, key: str, source: Path, meter: Meter | None = None) -> None:
        self._upload(key, source, True, meter or Meter(), None)

    def download(self, key: str, target: Path, meter: Meter | None = None) -> Attributes | None:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            if meter and meter.size >= LARGE_BYTES:
                with _download_lock, self._manager("read", meter) as (manager, progress):
                    name = self._object_name(key)
                    manager.download(self.bucket, name, str(target), None, progress).result()
                info = self.describe(key)  # The transfer manager keeps its responses to itself.
                return info.attributes if info else None
            with self._request("read") as s3:
                found = s3.get_object(**self._address(key))
                with closing(found["Body"]) as body, target.open("wb") as file:
                    shutil.copyfileobj(body, file, _BLOCK_BYTES)
                return from_metadata(found.get("Metadata"))
        except NoSuchKey:
            raise gone_error(self, key) from None

    def stream(self, key: str) -> Iterator[bytes]:
        try:
            with self._request("read") as s3:
                body = s3.get_object(**self._address(key))["Body"]
                with closing(body):
                    yield from body.iter_chunks(_BLOCK_BYTES)
        except NoSuchKey:
            raise gone_error(self, key) from None

    def delete(self, key: str) -> None:
        with suppress(NoSuchKey), self._request("delete from") as s3:
            s3.delete_object(**self._address(key))

    def _upload(
        self, key: str, source: Path, replace: bool, meter: Meter, attributes: Attributes | None
    ) -> None:
        fields = _headers(key, attributes)
        if source.stat().st_size >= LARGE_BYTES:
            with self._manager("write", meter, create_only=not replace) as (manager, progress):
                name = self._object_name(key)
                manager.upload(str(source), self.bucket, name, fields, progress).result()
            return
        with source.open("rb") as file, self._request("write", create_only=not replace) as s3:
            # For a file, boto3 waits for a "100 Continue" before it sends the body.
            is_small = source.stat().st_size <= _BLOCK_BYTES
            s3.put_object(**self._address(key), Body=file.read() if is_small else file, **fields)

    def _copy_on_server(
        self,
        key: str,
        source: S3Store,
        source_key: str,
        replace: bool,
        meter: Meter,
        attributes: Attributes | None,
    ) -> None:
        if (info := source.describe(source_key)) is None:
            raise gone_error(source, source_key)
        if info.size == 0:  # A part cannot be empty.
            with self._request("write", create_only=not replace) as s3:
                s3.put_object(**self._address(key), **_headers(key, attributes))
            return
        # S3 copies an object onto itself only if the metadata is replaced.
        fields = _headers(key, attributes) | {"MetadataDirective": "REPLACE"}
        origin = source._address(source_key)
        if replace and info.size < COPY_PART_BYTES:
            with self._request("write") as s3:
                s3.copy_object(**self._address(key), CopySource=origin, **fields)
            return
        # Many servers ignore a condition on a copy, and obey one on a copy in parts.
        parts = self._manager("write", meter, create_only=not replace, part_bytes=COPY_PART_BYTES)
        with parts as (manager, progress):
            manager.copy(origin, self.bucket, self._object_name(key), fields, progress).result()

    def _listing(self, folder: str, limit: int | None) -> Iterator[ObjectInfo]:
        limits = {"MaxItems": limit, "PageSize": min(limit, 1000)} if limit else {}
        prefix = self._object_name(f"{folder}/" if folder else "")
        for page in self._pages(Prefix=prefix, PaginationConfig=limits):
            for item in page.get("Contents", ()):
                # Without this, the placeholder of the store's own prefix would have an empty key.
                if key := item["Key"].removeprefix(self._object_name("")):
                    yield ObjectInfo(
                        key, item["Size"], item["LastModified"].timestamp(), item["ETag"]
                    )

    def _pages(self, **query: object) -> Iterator[Any]:
        with self._request("list") as s3:
            yield from s3.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, **query)

    def _object_name(self, key: str) -> str:
        return f"{self.prefix}/{key}" if self.prefix else key

    def _address(self, key: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self._object_name(key)}

    @contextmanager
    def _request(
        self, verb: str, *, in_parts: bool = False, create_only: bool = False
    ) -> Iterator[Any]:
        """Yield a boto3 client, and translate its exceptions."""
        action = f"{verb} {self.uri}"
        try:
            with s3_errors(action, self.bucket):
                s3 = self.client.get(in_parts=in_parts, create_only=create_only)
            with s3_errors(action, self.bucket, s3.meta.endpoint_url):
                yield s3
        except AccessDenied:
            self.client.reset()
            raise

    @contextmanager
    def _manager(
        self, verb: str, meter: Meter, *, create_only: bool = False, part_bytes: int | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """Yield a transfer manager that moves every object in parts, and its subscribers."""
        with self._request(verb, in_parts=True, create_only=create_only) as s3:
            from boto3.s3.transfer import ProgressCallbackInvoker
            from s3transfer.manager import TransferConfig, TransferManager

            def count(moved: int) -> None:
                meter.moved += moved

            meter.moved = 0
            config = TransferConfig(
                multipart_threshold=1,
                multipart_chunksize=part_bytes or PART_BYTES,
                max_request_concurrency=_PARALLEL_PARTS,
                io_chunksize=_BLOCK_BYTES,
                max_io_queue_size=4 * _PARALLEL_PARTS,
            )
            with TransferManager(s3, config) as manager:
                yield manager, [ProgressCallbackInvoker(count)]


def _headers(key: str, attributes: Attributes | None) -> dict[str, Any]:
    return {"ContentType": content_type(key), "Metadata": to_metadata(attributes)}
