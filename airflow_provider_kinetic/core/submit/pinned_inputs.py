"""Giving a new job the inputs of an earlier one, exactly as that had them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence

from airflow_provider_kinetic.runtime.contract import hub
from airflow_provider_kinetic.runtime.contract.input_pins import (
    InputPin,
    InputPins,
    listing_key,
    pins_key,
)
from airflow_provider_kinetic.runtime.contract.protocol import Input
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied
from airflow_provider_kinetic.runtime.contract.store import ObjectInfo, Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.stores import Stores, is_bucket_uri, listings


def problem_with(files: JobFiles, pin: InputPin, source: Input, stores: Stores) -> str:
    """Return a sentence if a job's input can no longer be had as it was, or else ''.

    What Airflow cannot see is left to the job: a data set, and a bucket that only the job may read.

    :param source: The input in the new job's launch. If its URI is a local path, that is read.
    """
    if hub.is_data_set(source.uri):
        return ""
    if not is_bucket_uri(source.uri):
        key = listings.first_changed_file(os.path.realpath(source.uri), listings.read(files, pin))
    elif pin.listing:
        try:
            key = _first_lost_object(files, pin, source, stores)
        except AccessDenied:
            return ""
    else:
        bucket, name = stores.open_bucket(pin.uri)
        count = sum(1 for _ in bucket.scan(name)) if pin.uri.endswith("/") else bucket.exists(name)
        return "" if count == pin.objects else f"The store no longer has all of {pin.source}."
    return "" if key is None else f"{source.uri.rstrip('/')}{key} has changed or is gone."


def _first_lost_object(files: JobFiles, pin: InputPin, source: Input, stores: Stores) -> str | None:
    bucket, name = stores.open_bucket(source.uri)
    listed = listings.read(files, pin)
    if source.mounted_at:
        return listings.first_difference(listed, listings.of_bucket(source.uri, stores))
    present = bucket.scan(name) if pin.objects > 1 else iter(())
    key = first_lost(bucket, (listings.in_bucket(name, each) for each in listed), present)
    return key and (key.removeprefix(name) if name else f"/{key}")


def first_lost(
    store: Store, listed: Iterable[ObjectInfo], present: Iterator[ObjectInfo]
) -> str | None:
    """Return the key of a listed object that can no longer be had. With no version, any will do."""
    # Both are sorted, so one pass spares a request for each object that has not changed.
    now = next(present, None)
    for then in listed:
        while now and now.key < then.key:
            now = next(present, None)
        is_there = now and now.key == then.key and then.version in ("", now.version)
        if not is_there and not store.find_version(then):
            return then.key
    return None


def take_over(original: JobFiles, files: JobFiles, pins: Sequence[InputPin]) -> None:
    """Make a job that has not started get these inputs of another's, or fail."""
    for listing in {pin.listing for pin in pins} - {""}:
        key, stored = listing_key(files, listing), listing_key(original, listing)
        files.store.copy(key, original.store, stored, replace=True)
    files.store.create(pins_key(files, 0), InputPins(inputs=list(pins), is_strict=True).to_json())
