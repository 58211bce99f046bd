"""The stores that hold jobs' files, and the registry that chooses one by a URI's scheme."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore
from airflow_provider_kinetic.runtime.stores.gcs.client import GcsClient
from airflow_provider_kinetic.runtime.stores.gcs.store import GcsStore
from airflow_provider_kinetic.runtime.stores.s3.client import MIN_BOTO3, S3Client
from airflow_provider_kinetic.runtime.stores.s3.store import S3Store


class StoreClient(Protocol):
    """A connection to one kind of object storage, which all of its stores share."""

    def has_console(self) -> bool:
        """Return whether the buckets are the cloud's own, which its web console shows."""

    def job_variables(self, given: Mapping[str, str], *, runs_on_worker: bool) -> dict[str, str]:
        """Return the variables that a job needs, besides ``given``, to reach the same buckets."""


@dataclass(frozen=True)
class StoreKind:
    """One kind of object storage, as the registry lists it."""

    # Makes a client that uses the environment's credentials.
    new_client: Callable[[], StoreClient]
    # Takes a client, a bucket and a prefix.
    new_store: Callable[[Any, str, str], Store]
    # The client's library, which a runner installs if its image lacks it, and its top package.
    requirement: str
    package: str
    is_installed: Callable[[], bool]
    # The web page of a folder, with {bucket} and {folder}. The latter is empty or ends in a slash.
    console_url: str
    # Whether a pod can mount a bucket, for Data(fuse=True).
    can_mount: bool


STORE_KINDS = {
    "gs": StoreKind(
        new_client=GcsClient,
        new_store=GcsStore,
        requirement="google-cloud-storage>=3",
        package="google",
        is_installed=GcsClient.is_installed,
        console_url="https://console.cloud.google.com/storage/browser/{bucket}/{folder}",
        can_mount=True,
    ),
    "s3": StoreKind(
        new_client=S3Client,
        new_store=S3Store,
        requirement="boto3>={}.{}".format(*MIN_BOTO3),
        package="boto3",
        is_installed=S3Client.is_installed,
        console_url="https://console.aws.amazon.com/s3/buckets/{bucket}?prefix={folder}",
        can_mount=False,
    ),
}
# For error messages.
BUCKET_PREFIXES = " or ".join(f"{scheme}://" for scheme in STORE_KINDS)
_BUCKET_URI = re.compile(r"(\w+)://([a-z0-9][a-z0-9._-]{1,220}[a-z0-9])(?:/([^\r\n]*))?")


class BucketUri(NamedTuple):
    """The parts of ``scheme://bucket/name``. The name has no final slash."""

    scheme: str
    bucket: str
    name: str


def parse_bucket_uri(uri: str) -> BucketUri | None:
    """Return the parts of a URI, or None if it is not in a bucket of a registered kind."""
    match = _BUCKET_URI.fullmatch(uri)
    if match is None or match[1] not in STORE_KINDS:
        return None
    return BucketUri(match[1], match[2], (match[3] or "").rstrip("/"))


def is_bucket_uri(uri: str) -> bool:
    return parse_bucket_uri(uri) is not None


def schemes_of(uris: Iterable[str]) -> list[str]:
    """Return the kinds of object storage that some URIs are in, as keys of ``STORE_KINDS``."""
    return sorted({parts.scheme for parts in map(parse_bucket_uri, uris) if parts})


def kinds_of(uris: Iterable[str]) -> list[StoreKind]:
    return [STORE_KINDS[scheme] for scheme in schemes_of(uris)]


class Stores:
    """Opens stores by URI. All stores of one kind share a client.

    :param clients: Clients with credentials of their own, by scheme.
    """

    def __init__(self, **clients: StoreClient) -> None:
        self._clients = {scheme: kind.new_client() for scheme, kind in STORE_KINDS.items()}
        self._clients.update(clients)

    def open(self, uri: str) -> Store:
        """Return the store at a bucket's URI or a directory's path."""
        if (parts := parse_bucket_uri(uri)) is None:
            return DirectoryStore(Path(uri))
        client = self._clients[parts.scheme]
        return STORE_KINDS[parts.scheme].new_store(client, parts.bucket, parts.name)

    def clients_for(self, uris: Iterable[str]) -> list[StoreClient]:
        """Return the client of each kind of object storage that some URIs are in."""
        return [self._clients[scheme] for scheme in schemes_of(uris)]

    def open_bucket(self, uri: str) -> tuple[Store, str]:
        """Return the whole bucket that a URI is in, and the URI's name in that bucket."""
        parts = parse_bucket_uri(uri)
        assert parts is not None
        return self.open(f"{parts.scheme}://{parts.bucket}"), parts.name
