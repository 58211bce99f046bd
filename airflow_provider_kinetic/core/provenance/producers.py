"""Finding the jobs that wrote the files at a path or a URI.

A default output location has its job's id in it. For a user's own, each job leaves an entry in a
tree of the store that mirrors the location's folders, so that those above and below are found too.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.core.provenance.documents import JobId, named_in
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord, Timestamp
from airflow_provider_kinetic.runtime.contract.store import CLOCK_SKEW, Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, read_or_none
from airflow_provider_kinetic.runtime.outputs.output_location import publications_to
from airflow_provider_kinetic.runtime.stores import Stores, is_bucket_uri

# Only so many of the latest jobs around one input are read.
_MOST_JOBS = 100
# So many of a job's files are checked, to see if something else has replaced them.
_MOST_CHECKED = 5

# The jobs that were found for a place, with or without the locations inside it.
Known = dict[tuple[str, bool], list[str]]


@dataclass(frozen=True, kw_only=True)
class _Written(Document):
    """The files that a job put in a location of the user's own."""

    job_id: JobId
    uri: str
    names: list[str]
    ended_at: Timestamp


def register(files: JobFiles, record: JobRecord) -> None:
    """Note what an ended job has put in its output location, if that is the user's own."""
    if record.output_uri == files.default_output_uri:
        return
    published = publications_to(record.output_uri, files, lambda _: None).values()
    own = [each for each in published if each.attempt == record.attempt]
    if not (names := sorted({name for each in own for name in (*each.files, *each.replaced)})):
        return
    # By the store's clock, as the watcher may come much later. Results follow the outputs.
    keys = [files.result_key(record.attempt, host) for host in range(record.hosts)]
    stored = map(files.store.describe, [*keys, files.export_key(record.attempt)])
    if ended_at := max((info.created_at for info in stored if info), default=0):
        uri = _normal(record.output_uri)
        entry = _Written(job_id=files.job_id, uri=uri, names=names, ended_at=ended_at)
        key = f"{_folders(uri)[-1]}/jobs/{ended_at:017.6f}-{files.job_id}.json"
        files.store.write(key, entry.to_json())


def find(
    places: Mapping[str, bool], store: Store, stores: Stores, known: Known
) -> dict[str, list[str]]:
    """Return, for each absolute path or bucket's URI, the jobs whose files it has, latest first.

    :param places: For each, whether the output locations inside it count.
    :param known: The answers that this submission has had. It gains the new ones.
    """
    listing = functools.cache(store.list)
    read = functools.cache(functools.partial(read_or_none, store, _Written))
    asked = {place: (_normal(place), looks_inside) for place, looks_inside in places.items()}
    new = list(set(asked.values()) - known.keys())
    has_entries = bool(new and store.list("producers", 1))

    def makers(question: tuple[str, bool]) -> list[str]:
        (uri, looks_inside), keys = question, set[str]()
        if has_entries:
            folders = [f"{folder}/jobs" for folder in _folders(uri)]
            keys = keys.union(*requests.map(listing, folders + _folders(uri)[-1:] * looks_inside))
        latest = sorted(keys, key=lambda key: key.rpartition("/")[2], reverse=True)[:_MOST_JOBS]
        found, seen = [], set[str]()
        for entry in filter(None, requests.map(read, latest)):
            written = (f"{entry.uri}/{name}" for name in entry.names)
            own = [
                each for each in written if f"{each}/".startswith(f"{uri}/") and each not in seen
            ]
            seen.update(own)
            if any(_is_unchanged(each, entry.ended_at, stores) for each in own[:_MOST_CHECKED]):
                found.append(entry.job_id)
        return list(dict.fromkeys(found or named_in(uri)))

    with ThreadPoolExecutor(8) as pool, ThreadPoolExecutor(16) as requests:
        known.update(zip(new, pool.map(makers, new), strict=True))
    return {place: known[question] for place, question in asked.items()}


def _is_unchanged(file: str, since: float, stores: Stores) -> bool:
    folder, _, name = file.rpartition("/")
    with suppress(KineticError):  # The job may have access that Airflow lacks.
        info = stores.open(folder or "/").describe(name)
        return info is not None and info.created_at <= since + CLOCK_SKEW
    return True


def _normal(place: str) -> str:
    return (place if is_bucket_uri(place) else os.path.realpath(place)).rstrip("/")


def _folders(uri: str) -> list[str]:
    """Return the tree's folder for each folder on the way to a location, and for it last."""
    steps = [digest(part)[:8] for part in uri.replace("://", ":").split("/")[:40]]
    return ["/".join(["producers", *steps[:depth]]) for depth in range(1, len(steps) + 1)]
