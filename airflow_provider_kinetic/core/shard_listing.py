"""Lists a call's shards into the store, before any accelerator is asked for."""

from __future__ import annotations

import gzip
import hashlib
import itertools
import json
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from airflow_provider_kinetic.core.cache import same_call
from airflow_provider_kinetic.core.cache.inputs import Inputs
from airflow_provider_kinetic.core.cache.values import ValueHasher
from airflow_provider_kinetic.core.config.data import location_text
from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.core.payload.build import Payload
from airflow_provider_kinetic.core.payload.call.shard_checks import too_many_shards
from airflow_provider_kinetic.core.payload.inputs import input_scan, input_upload, staging
from airflow_provider_kinetic.core.payload.request import Request
from airflow_provider_kinetic.core.submit import stored_submission
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import shard_names
from airflow_provider_kinetic.runtime.contract.protocol import ShardPlan
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.shards import (
    INDEX_NAME,
    MAX_SHARDS,
    Shard,
    listing_key,
)
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.stores import BUCKET_PREFIXES, Stores, is_bucket_uri
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore, as_file
from airflow_provider_kinetic.runtime.stores.local_files import digest_of

T = TypeVar("T")


def plan(payload: Payload, files: JobFiles, stores: Stores, log: LogFn) -> ShardPlan:
    """Return the plan of a payload's ``Shards``. A job that has begun on them keeps its list."""
    given, request = payload.packed.shards, payload.request
    assert given is not None
    pattern, workers = given.pattern, request.options.hardware.hosts
    if isinstance(given.source, list):
        hasher = ValueHasher(payload, Inputs(payload, stores, log))
        plain = list(hasher.of_items(given.source))
        whole = hashlib.sha256("".join(map(str, plain)).encode()).hexdigest()
        uri, source = "", f"a list, sha256 {whole[:16]}"
    else:
        uri = source = _locate(location_text(given.source) or "", request.call.base_dir)
        if not is_bucket_uri(uri):
            source = staging.source_name(uri, (payload.sources.root, payload.sources.bundle))
    if earlier := _earlier_plan(files, source, pattern):
        same_call.check(payload, files, stores, log)
        log(f"The job keeps its list of {earlier.count:,} shard(s), and runs those that are left")
        is_original = uri.startswith("/") and request.capabilities.shares_worker_files
        return replace(earlier, workers=workers, uri=uri if is_original else earlier.uri)
    if not uri:
        keys = (
            hasher.of_items(given.source, is_argument=True) if request.options.uses_cache else plain
        )
        shards = _of_items(keys, log)
    elif is_bucket_uri(uri):
        shards = _in_bucket(uri, _chooser(uri, pattern, request, stores, log), stores)
    else:
        found = shard_names.in_folder(uri, pattern)
        chosen = filter(_chooser(uri, pattern, request, stores, log), found)
        uri, shards = _in_folder(Path(uri), chosen, payload, files, log)
    count, listing, contents = _store(shards, files, source, pattern)
    same_call.check(payload, files, stores, log)
    log(f"The job has {count:,} shard(s) for {workers} worker(s)")
    return ShardPlan(
        count=count,
        workers=workers,
        source=source,
        pattern=pattern,
        uri=uri,
        listing=listing,
        contents=contents,
    )


def _locate(text: str, base: Path) -> str:
    text = text.removeprefix("file://")
    if is_bucket_uri(text):
        return text.rstrip("/")
    path = base.absolute() / Path(text).expanduser()
    if "://" in text or not path.is_dir():
        raise ConfigurationError(
            f"Shards({text[:200]!r}) is no folder; give a folder, a {BUCKET_PREFIXES} prefix or a "
            "list, and any pattern as the second argument."
        )
    return str(path.resolve())


def _earlier_plan(files: JobFiles, source: str, pattern: str) -> ShardPlan | None:
    stored = stored_submission.read(files) if files.has_begun_shards() else None
    if stored is None or (earlier := stored.launch.shards) is None:
        return None
    if (earlier.source, earlier.pattern) != (source, pattern):
        raise ConfigurationError(
            f"The job has begun on other shards ({earlier.source}, {earlier.pattern!r}); give the "
            "task those again, or clear it to start afresh."
        )
    return replace(earlier, cache_key="", dag_files={}, reuses_since=0.0)


def _of_items(keys: Iterable[str | None], log: LogFn) -> Iterator[Shard]:
    """An item's position is no part of its key, so one that has moved is still reused."""
    unknown = 0
    for position, key in enumerate(keys):
        unknown += key is None
        yield Shard(shard_names.of_position(position), key or uuid.uuid4().hex)
    if unknown:
        log(f"{unknown:,} item(s) are not cached, as Airflow cannot see if what they name changed")


def _chooser(
    uri: str, pattern: str, request: Request, stores: Stores, log: LogFn
) -> Callable[[str], bool]:
    """Return the test of whether a file is a shard. The task's own earlier outputs are none."""
    outputs = (location_text(request.options.output_dir) or "").removeprefix("file://").rstrip("/")
    if outputs and not is_bucket_uri(outputs):
        outputs = str((request.call.base_dir / Path(outputs).expanduser()).resolve())
    if outputs == uri:
        raise ConfigurationError(f"{uri} has the shards and is output_dir too; choose another.")
    is_inside = outputs.startswith(f"{uri}/")
    listed, folder = None, stores.open(uri)
    if folder.exists(INDEX_NAME):
        log(f"{uri} has another task's outputs, so only the files in its {INDEX_NAME} count")
        with as_file(folder, INDEX_NAME, None) as index:
            listed = shard_names.in_index(index)

    def is_shard(name: str) -> bool:
        if is_inside and f"{uri}/{name}".startswith(f"{outputs}/"):
            return False
        return shard_names.matches(name, pattern) and (listed is None or hash(name) in listed)

    return is_shard


def _in_bucket(uri: str, is_shard: Callable[[str], bool], stores: Stores) -> Iterator[Shard]:
    for info in stores.open(uri).scan(""):
        if not info.key.endswith("/") and is_shard(info.key):
            key = digest(info.key, info.size, info.version)
            yield Shard(info.key, key, info.size, info.version, info.generation)


def _in_folder(
    folder: Path, chosen: Iterator[str], payload: Payload, files: JobFiles, log: LogFn
) -> tuple[str, Iterator[Shard]]:
    """Return where the job reads a local folder's shards, and those. A cluster gets only them."""
    request, uri = payload.request, str(folder)
    is_local = request.capabilities.shares_worker_files
    with input_scan.read_errors(), tempfile.TemporaryDirectory() as temporary:
        names = list(_within_limit(chosen))
        entries = [input_scan.file_entry(name, f"{folder}/{name}") for name in names]
        # Before the files are read, so that the job notices a change during that.
        found = (DirectoryStore(folder).describe(name) if is_local else None for name in names)
        versions = [info.version if info else "" for info in found]
        contents = versions
        if names and (request.options.uses_cache or not is_local):
            links = Path(temporary, folder.name or "data")
            for entry in entries:
                (links / entry.name).parent.mkdir(parents=True, exist_ok=True)
                (links / entry.name).symlink_to(entry.path)

            def log_as_folder(line: str) -> None:
                log(line.replace(str(links), str(folder)))

            scan = input_scan.scan(links, payload.scans, log_as_folder)
            contents = list(map(scan.file_digest, range(len(names))))
            if not is_local:
                owner = request.identity.owner.get("dag_id") or request.identity.owner.get("script")
                rest = (log_as_folder, files.mark_used, payload.scans, owner or "")
                uri = input_upload.upload(links, files.store, *rest).uri.rstrip("/")
    return uri, (
        Shard(entry.name, digest(entry.name, content), entry.size, version)
        for entry, content, version in zip(entries, contents, versions, strict=True)
    )


def _store(
    shards: Iterable[Shard], files: JobFiles, source: str, pattern: str
) -> tuple[int, str, str]:
    """Store a list of shards. Return its length, its digest and that of its keys."""
    count, keys = 0, hashlib.sha256()
    with tempfile.NamedTemporaryFile() as file:
        with gzip.GzipFile("", "wb", 1, file, mtime=0) as lines:
            for shard in _within_limit(shards):
                _check_name(shard.name, source)
                lines.write(f"{json.dumps(shard)}\n".encode())
                keys.update(shard.key.encode())
                count += 1
        if not count:
            raise ConfigurationError(
                f"No file in {source} fits the pattern {pattern!r}; correct the one or the other."
            )
        file.flush()
        listing = digest_of(Path(file.name))
        files.store.upload(listing_key(files, listing), Path(file.name))
    return count, listing, keys.hexdigest()


def _check_name(name: str, source: str) -> None:
    parts = name.split("/")
    is_odd = not shard_names.is_storable(name) or {"", ".", ".."}.intersection(parts)
    if is_odd or len(name.encode()) > input_scan.MAX_NAME_BYTES or parts[0] == INDEX_NAME:
        raise ConfigurationError(
            f"{name[:200]!r} in {source} cannot name a folder of the outputs; rename it, or give a "
            "pattern that leaves it out."
        )


def _within_limit(items: Iterable[T]) -> Iterator[T]:
    rest = iter(items)
    yield from itertools.islice(rest, MAX_SHARDS)
    if next(rest, None) is not None:
        raise too_many_shards()
