"""Pruning what jobs share or leave behind: source zips, uploaded inputs, notes and folders."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from airflow_provider_kinetic.cli.console import echo
from airflow_provider_kinetic.core.gcp.provision.plan import Step
from airflow_provider_kinetic.core.monitor.outcome import should_restart
from airflow_provider_kinetic.core.reports import job_index, tries
from airflow_provider_kinetic.core.reports.outputs import size_text
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, job_ids
from airflow_provider_kinetic.runtime.stores.transfer import PARALLEL_TRANSFERS, delete_all

# Matches only names that are digests, because users keep folders such as data/corpus in the same
# bucket.
_SHARED_KEY = re.compile(r"sources/[0-9a-f]{64}\.zip$|data/[0-9a-f]{64}(?=/)")


def steps(store: Store, cutoff: float, *, unrecorded: Set[str], gone: Set[str]) -> list[Step]:
    """Return the steps that delete unused source zips, unused inputs and empty job folders.

    :param cutoff: Only files older than this time, in seconds since the epoch, are deleted.
    :param unrecorded: The ids of the jobs whose records earlier steps delete.
    :param gone: Those whose provenance they delete too, so that their uses do not count.
    """

    def remove_unused(log: LogFn) -> None:
        # Search again, as a job may have started to use a file during the confirmation prompt.
        unused = _unused_files(store, older_than=cutoff, ignoring=set(), log=log)
        delete_all(store, (key for sizes in unused.values() for key in sizes), log)
        for folder in unused:
            store.remove_empty_folders(folder)

    def remove_empty(log: LogFn) -> None:
        for job_id in empty:
            store.remove_empty_folders(JobFiles(store, job_id).prefix)

    def remove_entries(log: LogFn) -> None:
        # Only these, and only if their jobs did go: a job may have been kept or started since.
        keys = set(entries).intersection(job_index.unused(store, job_ids(store)))
        delete_all(store, keys, log)

    steps = []
    if unused := _unused_files(store, older_than=cutoff, ignoring=gone, log=echo):
        size = size_text(sum(sum(sizes.values()) for sizes in unused.values()))
        title = f"Remove {len(unused)} source zip(s) and uploaded input(s) that no other job uses"
        steps.append(Step(f"{title}: {size}", remove_unused))
    if notes := tries.unused(store, cutoff, job_ids(store) - unrecorded):
        title = f"Remove the notes of {len(notes)} tries whose jobs are gone"
        steps.append(Step(title, functools.partial(delete_all, store, notes)))
    if entries := job_index.unused(store, job_ids(store) - unrecorded):
        title = f"Remove {len(entries)} attempt(s) of jobs that are gone from the store's index"
        steps.append(Step(title, remove_entries))
    if empty := store.folders("jobs", with_empty=True) - job_ids(store):
        steps.append(Step(f"Remove the empty folders of {len(empty)} job(s)", remove_empty))
    return steps


def _unused_files(
    store: Store, *, older_than: float, ignoring: Set[str], log: LogFn
) -> dict[str, dict[str, int]]:
    """Return each unused source zip or input, with the keys and sizes of its files.

    Nothing is returned if a job that may still run has not recorded what it uses.

    :param older_than: A Unix time. Anything written later is left out.
    :param ignoring: Ids of jobs that are about to be removed, whose uses do not count.
    """
    candidates: dict[str, dict[str, int]] = defaultdict(dict)
    for key, size in (store.list("sources") | store.list("data")).items():
        if match := _SHARED_KEY.match(key):
            candidates[match[0]][key] = size
    unused = {}
    for shared, sizes in candidates.items():
        if (info := store.describe(next(iter(sizes)))) and info.created_at < older_than:
            unused[shared] = sizes
    if not unused:
        return {}
    # Read the uses last: a job records a use before it checks whether the file exists.
    ids = (job_ids(store) | store.folders("provenance")) - ignoring
    jobs = [JobFiles(store, job_id) for job_id in ids]
    with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
        for files, used in zip(jobs, pool.map(JobFiles.used, jobs), strict=True):
            if not used and may_run(files):
                log(f"Leaving sources and inputs: {files.job_id} does not say which it needs.")
                return {}
            for shared in used:
                unused.pop(shared, None)
    return unused


def may_run(files: JobFiles) -> bool:
    """Return whether the job has not ended, or will be restarted."""
    with suppress(UnreadableDocument):  # A job with unreadable documents cannot restart.
        if record := files.latest_record():
            outcome = files.outcome(record.attempt)
            return outcome is None or should_restart(record, outcome)
    return False
