"""The inputs of a call: each ``Data``, and what a path or a bucket's URI in an argument names.

An input's *version* is a digest of its names, contents, execute bits and links, and is part of the
key. Its *stamp* changes with every write, even one that is undone, and shows whether the input
changed under the job.
"""

# Unlike Path's methods, these functions never raise for a text that is no valid path.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113, PTH120

from __future__ import annotations

import hashlib
import itertools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from airflow_provider_kinetic.core.backends.kubernetes import override
from airflow_provider_kinetic.core.config.data import Data, path_in_word
from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.core.payload.build import Payload
from airflow_provider_kinetic.core.payload.inputs import input_scan, staging
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract import hub
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, LogFn
from airflow_provider_kinetic.runtime.contract.store import Attributes, ObjectInfo
from airflow_provider_kinetic.runtime.stores import Stores, attributes, is_bucket_uri
from airflow_provider_kinetic.runtime.stores.transfer import PARALLEL_TRANSFERS

# S3's listings have no attributes, and to ask for them takes a request for each object.
_MOST_DESCRIBED = 1000
_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")
# The part of a pattern such as `/tables/part-*.csv` that follows its folder.
_WILDCARDS = re.compile(r"(?<=/)[^/]*[*?[{].*")


class NoReliableKey(Exception):
    """Something that a call depends on cannot be compared with what it was. The text says what."""


class Inputs:
    """Reads the versions of one call's inputs, and keeps their stamps."""

    def __init__(self, payload: Payload, stores: Stores, log: LogFn) -> None:
        # By path or URI.
        self.stamps = payload.stamps
        self._versions: dict[str, str] = {}
        self._payload, self._stores, self._log = payload, stores, log
        pods = payload.request.conn.pod_override, payload.request.options.pod_override
        self._mounts = [path for pod in pods for path in override.mount_paths(pod)]

    def of_data(self, data: Data) -> str:
        """Return the version of a ``Data``. Where it lies is no part of that."""
        if data.source is None:
            return ""
        origin = staging.locate(data, self._payload.request.call.base_dir, self._stores)
        if hub.is_data_set(origin):
            if not _COMMIT_HASH.fullmatch(hub.arguments(origin).get("revision", "")):
                raise NoReliableKey(f"{origin} may change, as its revision= is no commit's hash")
            return origin
        try:
            return self._version(origin)
        except AccessDenied:
            raise NoReliableKey(f"Airflow may not list {origin}, to see if it changed") from None

    def of_text(self, text: str) -> str:
        """Return the version of what a text names, or '' if it is no path and no bucket's URI."""
        if not (origin := self._origin(text)):
            return ""
        try:
            return self._version(origin)
        except (KineticError, ImportError) as error:
            reason = str(error).rstrip(".")
            raise NoReliableKey(f"Airflow cannot see if {origin} changed ({reason})") from None

    def _origin(self, text: str) -> str | None:
        """Return the place that a text names. A relative path names a file that is sent."""
        text = path_in_word(text)
        if is_bucket_uri(text):
            return _WILDCARDS.sub("", text)
        if not text.startswith(("/", "~/")) or "\n" in text or "\0" in text:
            return None
        if not self._payload.request.capabilities.shares_worker_files:
            if any(Path(posixpath.normpath(text)).is_relative_to(each) for each in self._mounts):
                raise NoReliableKey(f"Airflow cannot see if {text} changed, in a pod's volume")
            return None  # It is in the image or in a volume that is a Data.
        path = os.path.expanduser(text)
        if not os.path.exists(path):
            path = _WILDCARDS.sub("", path)
        return os.path.normpath(path) if path.strip("/") else None  # "/" is a separator.

    def _version(self, origin: str) -> str:
        if origin not in self._versions:
            # The stamp comes first, so that it also shows a write during the reading.
            self.stamps[origin] = stamp = _stamp(origin, self._stores)
            read = self._bucket_version if is_bucket_uri(origin) else self._local_version
            self._versions[origin] = read(origin) if stamp else ""
        return self._versions[origin]

    def _local_version(self, origin: str) -> str:
        path, real = Path(origin), Path(origin).resolve()
        self._payload.scans.pop(path, None)  # It may be older than the stamp.
        contents = input_scan.scan(path, self._payload.scans, self._log).digest
        with input_scan.read_errors():
            names = (entry.name.rstrip("/") for entry in input_scan.walk(origin, real.name))
            found = (attributes.read(real.parent, name) for name in names)
            return digest(contents, _digest_all(map(_without_times, found)))

    def _bucket_version(self, uri: str) -> str:
        bucket, name = self._stores.open_bucket(uri)
        parent, listing = name.rpartition("/")[0], _objects(uri, self._stores)

        def described(info: ObjectInfo) -> ObjectInfo:
            return info if info.attributes else bucket.describe(info.key) or info

        def version(info: ObjectInfo) -> object:
            # Attributes that are unknown cannot have changed unless the object was written again.
            rest = _without_times(info.attributes) if info.attributes else info.created_at
            return info.key.removeprefix(parent).lstrip("/"), info.size, info.version, rest

        with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
            first = pool.map(described, itertools.islice(listing, _MOST_DESCRIBED))
            return _digest_all(map(version, itertools.chain(first, listing)))


def first_changed(stamps: Mapping[str, str], stores: Stores) -> str | None:
    """Return an input that has changed since its stamp was taken, or can no longer be read."""
    for origin, stamp in stamps.items():
        try:
            if _stamp(origin, stores) != stamp:
                return origin
        except (AccessDenied, ConfigurationError):
            return origin
    return None


def _stamp(origin: str, stores: Stores) -> str:
    """Return an input's stamp, which is '' for a path that is neither a file nor a folder."""
    if is_bucket_uri(origin):
        listing = _objects(origin, stores)
        return _digest_all((info.key, info.version, info.created_at) for info in listing)
    if not (os.path.isdir(origin) or os.path.isfile(origin)):
        return ""
    with input_scan.read_errors():
        paths = {entry.path for entry in input_scan.walk(origin, "input")}
        # A folder's times show a file or a link that came and went.
        paths |= {os.path.dirname(path) for path in paths if path != origin}
        statuses = [os.lstat(origin), *map(os.stat, sorted(paths))]
    return _digest_all((each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses)


def _objects(uri: str, stores: Stores) -> Iterator[ObjectInfo]:
    bucket, name = stores.open_bucket(uri)
    single = bucket.describe(name) if name and not uri.endswith("/") else None
    return iter([single]) if single else bucket.scan(name)


def _without_times(found: Attributes) -> object:
    """Leave out the times, or each checkout of a repository would be another input."""
    return found.is_executable, found.links


def _digest_all(items: Iterable[object]) -> str:
    hasher = hashlib.sha256()
    for item in items:
        hasher.update(f"{item!r}\n".encode())
    return hasher.hexdigest()
