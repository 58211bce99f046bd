"""Pruning the cache's entries for shards whose files are gone or have been replaced."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Set
from contextlib import suppress

from airflow_provider_kinetic.cli.console import echo
from airflow_provider_kinetic.cli.unused_files import may_run
from airflow_provider_kinetic.core.client import Client
from airflow_provider_kinetic.core.config.identity import JOB_ID
from airflow_provider_kinetic.core.gcp.provision.plan import Step
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.shards import ShardResult, voucher_key
from airflow_provider_kinetic.runtime.contract.store import Meter, ObjectInfo
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, read_or_none
from airflow_provider_kinetic.runtime.stores import is_bucket_uri
from airflow_provider_kinetic.runtime.stores.transfer import delete_all, transfer

_KEY = re.compile(rf"cache/(?P<call>\w+)/(shards/\w+|jobs/(?P<voucher>{JOB_ID}))\.json")


def steps(client: Client, cutoff: float, gone: Set[str]) -> list[Step]:
    """Return the step that deletes such entries, if any was written before the cutoff.

    :param gone: The jobs that earlier steps delete with their outputs and provenance.
    """

    def remove(log: LogFn) -> None:
        # Search again, as a job may have been kept, or have run a shard again, in the meantime.
        delete_all(client.store, keys := _unused(client, cutoff, set(), log), log)
        for folder in {key.rsplit("/", 2)[0] for key in keys}:
            client.store.remove_empty_folders(folder)

    count = len(_unused(client, cutoff, gone, echo))
    title = f"Remove {count} file(s) of the cache of shards that lead to no outputs"
    return [Step(title, remove)] if count else []


def _unused(client: Client, cutoff: float, gone: Set[str], log: LogFn) -> list[str]:
    store, unused = client.store, []
    # A job's voucher is needed while any entry is its work, even in a later job's outputs.
    vouchers, needed = set(), set()
    has_files = functools.cache(lambda folder: bool(store.list(folder, 1)))
    own_folder = re.compile(rf"{re.escape(store.uri)}/outputs/({JOB_ID})/")

    def has_outputs(entry: ShardResult) -> bool:
        if match := own_folder.match(entry.folder):
            return match[1] not in gone and has_files(JobFiles(store, match[1]).outputs_prefix)
        if entry.versions:
            return _is_unchanged(client, entry)
        maker = JobFiles(store, entry.job_id)
        return maker.job_id not in gone and has_files(maker.provenance_prefix)

    def check(info: ObjectInfo, _: Meter) -> None:
        if (match := _KEY.fullmatch(info.key)) is None:
            return
        is_old = info.created_at < cutoff
        if match["voucher"]:
            if is_old and not may_run(JobFiles(store, match["voucher"])):
                vouchers.add(info.key)
        elif entry := read_or_none(store, ShardResult, info.key):
            if is_old and not has_outputs(entry):
                unused.append(info.key)
            else:
                needed.add(voucher_key(match["call"], entry.job_id))

    transfer(check, ((info, 0) for info in store.scan("cache")), log)
    return [*unused, *vouchers - needed]


def _is_unchanged(client: Client, entry: ShardResult) -> bool:
    """Return whether a user's own location has a shard's first file, or cannot be seen."""
    folder, (name, version) = entry.folder, next(iter(entry.versions.items()))
    # A directory that is missing may be on a disk that is not mounted.
    is_visible = is_bucket_uri(folder) or os.access(folder.rpartition("/")[0], os.R_OK)
    if is_visible and client.backend.capabilities.may_open(folder):
        with suppress(KineticError):
            found = client.stores.open(folder).describe(name)
            return found is not None and found.version == version
    return True
