"""The store implementation for Amazon S3 and compatible servers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.exceptions import ConfigurationError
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
from airflow_provider_kinetic.runtime.stores.attributes import from_metadata, to_metadata
from airflow_provider_kinetic.runtime.stores.directory import as_file
from airflow_provider_kinetic.runtime.stores.local_files import content_type, filled_in_parts
from airflow_provider_kinetic.runtime.stores.open_uploads import aborted_unless_done
from airflow_provider_kinetic.runtime.stores.s3.client import (
    NoSuchKey,
    PreconditionFailed,
    S3Client,
    s3_errors,
)

# No bytes of a copy pass through this machine, so its parts can be larger.
COPY_PART_BYTES = 256 * 2**20
_BLOCK_BYTES = 2**20
# How often a part is asked for, if its answer breaks off. boto3 retries only until it begins.
_READ_ATTEMPTS = 5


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

    def describe(self, key: str, **version: str) -> ObjectInfo | None:
        with suppress(NoSuchKey), self._request("read") as s3:
            try:
                found = s3.head_object(**self._address(key), **version)
            except s3.exceptions.ClientError as error:
                # The answer to HEAD has no body, so only a GET tells why it was refused.
                if error.response["Error"]["Code"] in ("400", "403"):
                    s3.get_object(**self._address(key), **version)["Body"].close()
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

    def children(self, prefix: str) -> Iterator[tuple[str, int]]:
        for page in self._pages(Prefix=self._object_name(prefix), Delimiter="/"):
            sizes = {item["Key"]: item["Size"] for item in page.get("Contents", ())}
            sizes |= {item["Prefix"]: 0 for item in page.get("CommonPrefixes", ())}
            for name, size in sorted(sizes.items()):
                if name != self._object_name(prefix) or name[-1] != "/":  # Not its placeholder.
                    yield name.removeprefix(self._object_name("")), size

    def folders(self, folder: str, *, with_empty: bool = False) -> set[str]:
        return {key.split("/")[-2] for key, _ in self.children(f"{folder}/") if key[-1] == "/"}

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

    def download(
        self, key: str, target: Path, meter: Meter | None = None, listed: ObjectInfo | None = None
    ) -> Attributes | None:
        if not target.parent.is_dir():  # It takes half the system calls of a mkdir.
            target.parent.mkdir(parents=True, exist_ok=True)
        meter = meter or Meter()
        version = _only(listed) if listed else {}
        try:
            if meter.size >= scheduler.LARGE_BYTES:
                return self._download_in_parts(key, target, meter, version)
            with scheduler.turn(meter), self._request("read") as s3:
                found = s3.get_object(**self._address(key), **version)
                with closing(found["Body"]) as body, target.open("wb") as file:
                    while block := body.read(scheduler.BLOCK_BYTES):
                        meter.add(file.write(block))
                return from_metadata(found.get("Metadata"))
        except (NoSuchKey, PreconditionFailed) as error:
            if listed:
                raise ObjectChanged(f"{self.uri}/{key}") from None
            raise gone_error(self, key) if isinstance(error, NoSuchKey) else error from None

    def peek(self, listed: ObjectInfo) -> Attributes | None:
        with suppress(NoSuchKey, PreconditionFailed), self._request("read") as s3:
            # HEAD would not show that the object's KMS key may be used.
            found = s3.get_object(**self._address(listed.key), **_only(listed), Range="bytes=0-0")
            with closing(found["Body"]) as body:
                body.read()
            return from_metadata(found.get("Metadata"))
        return None

    def find_version(self, listed: ObjectInfo) -> ObjectInfo | None:
        if (now := self.describe(listed.key)) and now.version == listed.version:
            return now
        # A listing has no version ids, so only an object that has changed needs the right to
        # list and get versions. Some servers have none.
        address = self._address(listed.key)
        with suppress(ConfigurationError), self._request("list the versions in") as s3:
            paginator = s3.get_paginator("list_object_versions")
            for page in paginator.paginate(Bucket=self.bucket, Prefix=address["Key"]):
                for item in page.get("Versions", ()):
                    if item["Key"] != address["Key"]:  # The longer names come last.
                        return None
                    if item["ETag"] == listed.version:
                        found = self.describe(listed.key, VersionId=item["VersionId"])
                        return found and found._replace(generation=item["VersionId"])
        return None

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

    def _download_in_parts(
        self, key: str, target: Path, meter: Meter, version: dict[str, str]
    ) -> Attributes | None:
        if (info := self.describe(key, **version)) is None:
            raise NoSuchKey
        # The condition keeps parts of two versions out of one file.
        address = self._address(key) | {"IfMatch": info.version} | version

        def fetch(_: int, part: range) -> None:
            attempts_left = _READ_ATTEMPTS
            while part:
                with self._request("read", in_parts=True) as s3:
                    found = s3.get_object(**address, Range=_byte_range(part))
                try:
                    with self._request("read", in_parts=True), closing(found["Body"]) as body:
                        if found["ContentLength"] != len(part):
                            raise Unavailable(f"S3 sent the wrong part of {self.uri}/{key}.")
                        while block := body.read(scheduler.BLOCK_BYTES):
                            write_at(part.start, block)
                            part = part[len(block) :]
                            meter.add(len(block))
                except Unavailable:
                    attempts_left -= 1
                    # With every byte there, it is the checksum that has failed.
                    if not (part and attempts_left and may_retry()):
                        raise

        with filled_in_parts(target) as write_at:
            scheduler.in_parts(fetch, scheduler.split(info.size, scheduler.PART_BYTES), meter)
        return info.attributes

    def _upload(
        self, key: str, source: Path, replace: bool, meter: Meter, attributes: Attributes | None
    ) -> None:
        fields, size = _headers(key, attributes), source.stat().st_size
        if size >= scheduler.LARGE_BYTES:
            self._upload_in_parts(key, source, replace, meter, fields)
            return
        # For a file, boto3 waits for a "100 Continue" before it sends the body.
        is_small = size <= _BLOCK_BYTES
        with (
            scheduler.turn(meter, size if is_small else 0),
            source.open("rb") as file,
            self._request("write") as s3,
        ):
            body = file.read() if is_small else file
            s3.put_object(**self._address(key), Body=body, **fields, **_condition(replace))

    def _upload_in_parts(
        self, key: str, source: Path, replace: bool, meter: Meter, fields: dict[str, Any]
    ) -> None:
        with self._request("write", in_parts=True) as s3:
            from s3transfer.utils import ReadFileChunk

            wants_checksum = s3.meta.config.request_checksum_calculation == "when_supported"
        checksum = {"ChecksumAlgorithm": "CRC32"} if wants_checksum else {}

        def count(bytes_transferred: int) -> None:  # It is negative when boto3 rewinds.
            meter.add(bytes_transferred)

        def send(address: dict[str, Any], part: range) -> dict[str, str]:
            with ReadFileChunk.from_filename(source, part.start, len(part), [count]) as body:
                sent = s3.upload_part(**address, Body=body, **checksum)
            names = ("ETag", "ChecksumCRC32") if wants_checksum else ("ETag",)
            return {name: sent[name] for name in names if name in sent}

        parts = scheduler.split(source.stat().st_size, scheduler.PART_BYTES)
        self._write_in_parts(key, send, parts, replace, meter, fields | checksum)

    def _write_in_parts(
        self,
        key: str,
        send: Callable[[dict[str, Any], range], dict[str, str]],
        parts: Sequence[range],
        replace: bool,
        meter: Meter,
        fields: dict[str, Any],
    ) -> None:
        """Make a multipart upload. ``send`` takes a part's address and returns its receipt."""
        with self._request("write", in_parts=True) as s3:
            begun = s3.create_multipart_upload(**self._address(key), **fields)
            upload = self._address(key) | {"UploadId": begun["UploadId"]}

            def send_numbered(number: int, part: range) -> dict[str, Any]:
                return {"PartNumber": number, **send({**upload, "PartNumber": number}, part)}

            with aborted_unless_done(lambda: self.client.get().abort_multipart_upload(**upload)):
                receipts = {"Parts": scheduler.in_parts(send_numbered, parts, meter)}
                s3.complete_multipart_upload(
                    **upload, MultipartUpload=receipts, **_condition(replace)
                )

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
        fields, origin = _headers(key, attributes), source._address(source_key)
        if info.size == 0:  # A part cannot be empty.
            with self._request("write") as s3:
                s3.put_object(**self._address(key), **fields, **_condition(replace))
            return
        if replace and info.size < COPY_PART_BYTES:
            with self._request("write") as s3:
                # S3 copies an object onto itself only if the metadata is replaced.
                fields["MetadataDirective"] = "REPLACE"
                s3.copy_object(**self._address(key), CopySource=origin, **fields)
            return

        def send(address: dict[str, Any], part: range) -> dict[str, str]:
            copied = self.client.get(in_parts=True).upload_part_copy(
                **address,
                CopySource=origin,
                CopySourceRange=_byte_range(part),
                CopySourceIfMatch=info.version,
            )
            meter.add(len(part))
            return {"ETag": copied["CopyPartResult"]["ETag"]}

        # Many servers ignore a condition on a copy, and obey one on a copy in parts.
        parts = scheduler.split(info.size, COPY_PART_BYTES)
        self._write_in_parts(key, send, parts, replace, meter, fields)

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
    def _request(self, verb: str, *, in_parts: bool = False) -> Iterator[Any]:
        """Yield a boto3 client, and translate its exceptions."""
        action = f"{verb} {self.uri}"
        try:
            with s3_errors(action, self.bucket):
                s3 = self.client.get(in_parts=in_parts)
            with s3_errors(action, self.bucket, s3.meta.endpoint_url):
                yield s3
        except AccessDenied:
            self.client.reset()
            raise


def _byte_range(part: range) -> str:
    return f"bytes={part[0]}-{part[-1]}"


def _only(listed: ObjectInfo) -> dict[str, str]:
    """Return the fields of a request that accepts no other version of an object."""
    version_id = {"VersionId": listed.generation} if listed.generation else {}
    return {"IfMatch": listed.version, **version_id}


def _condition(replace: bool) -> dict[str, str]:
    return {} if replace else {"IfNoneMatch": "*"}


def _headers(key: str, attributes: Attributes | None) -> dict[str, Any]:
    return {"ContentType": content_type(key), "Metadata": to_metadata(attributes)}
