"""Bringing a job's inputs onto its disk."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract import hub
from airflow_provider_kinetic.runtime.contract.protocol import Input, no_such_input
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Meter
from airflow_provider_kinetic.runtime.stores import Stores, is_bucket_uri
from airflow_provider_kinetic.runtime.stores.local_files import place_in
from airflow_provider_kinetic.runtime.stores.transfer import transfer


@dataclass
class LocalInputs:
    """Where the inputs are, and what the function's own process has yet to do about them."""

    paths: list[str] = field(default_factory=list)
    # From the path at which something must appear to where it is.
    mounts: dict[str, str] = field(default_factory=dict)
    # From a folder to the data set that is to fill it.
    data_sets: dict[str, str] = field(default_factory=dict)


class InputDownloader:
    """Calling it again after an outage goes on from the first input that is not whole."""

    def __init__(self, folder: Path, stores: Stores, log: LogFn) -> None:
        self._folder = folder
        self._service = stores
        self._log = log
        self._fetched: dict[Input, Path] = {}

    def place(self, inputs: list[Input]) -> LocalInputs:
        placed = LocalInputs()
        for wanted in inputs:
            path = self._fetched[wanted] = self._fetched.get(wanted) or self._fetch(wanted)
            if hub.is_data_set(wanted.uri):
                placed.data_sets[str(path)] = wanted.uri
            if wanted.volume is None:
                placed.paths.append(str(path))
            elif not wanted.is_volume_ready:
                inside = "" if path.is_dir() else f"/{path.name}"
                placed.mounts[wanted.volume + inside] = str(path)
        return placed

    def _fetch(self, wanted: Input) -> Path:
        is_data_set = hub.is_data_set(wanted.uri)
        if not is_data_set and not is_bucket_uri(wanted.uri):
            return Path(wanted.uri)
        volume = Path(wanted.volume) if wanted.volume and wanted.is_volume_ready else None
        folder = volume or self._folder / str(len(self._fetched))
        if is_data_set:
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        bucket, name = self._service.open_bucket(wanted.uri)
        target = place_in(folder, name.rpartition("/")[2] or "data")
        if name and not wanted.uri.endswith("/") and (found := bucket.describe(name)):
            with _writing(wanted.uri):
                transfer(
                    lambda key, meter: bucket.download(key, target, meter),
                    {name: found.size},
                    self._log,
                )
            return target
        count = self._fetch_prefix(wanted.uri, volume or target)
        if wanted.objects is not None and count != wanted.objects:
            raise KineticError(
                f"{wanted.uri} has {count} of the {wanted.objects} file(s) that were uploaded, as "
                "when a lifecycle rule removes some; the next try uploads them again."
            )
        if not count:
            raise no_such_input(wanted.uri)
        return volume or target

    def _fetch_prefix(self, uri: str, target: Path) -> int:
        bucket, name = self._service.open_bucket(uri)
        prefix = f"{name}/" if name else ""
        seen_paths: dict[str, str] = {}

        def download(key: str, meter: Meter) -> None:
            inner = key.removeprefix(prefix)
            path = place_in(target, inner)
            with _writing(f"{bucket.uri}/{key}"):
                if key.endswith("/"):  # Such an object stands for a folder.
                    path.mkdir(parents=True, exist_ok=True)
                    return
                # "a//b" and "a/./b" are other objects than "a/b", and the same file.
                normalized = "/".join(part for part in inner.split("/") if part not in ("", "."))
                if normalized != inner and (
                    seen_paths.setdefault(normalized, key) != key
                    or bucket.exists(prefix + normalized)
                ):
                    raise FileExistsError(errno.EEXIST, f"another object is also {normalized!r}")
                bucket.download(key, path, meter)

        return transfer(download, ((o.key, o.size) for o in bucket.scan(name)), self._log)


@contextmanager
def _writing(uri: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise ConfigurationError(
                f"The disk is full at {uri!r}; raise disk=, or mount the input with fuse=True."
            ) from None
        raise ConfigurationError(
            f"The object {uri!r} cannot become a file ({error.strerror}); rename it."
        ) from None
