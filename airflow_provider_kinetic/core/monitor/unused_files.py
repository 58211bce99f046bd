"""Finds the source zips and uploaded inputs that no job in the store uses."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from airflow_provider_kinetic.core.monitor.outcome import should_restart
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, job_ids
from airflow_provider_kinetic.runtime.stores.transfer import PARALLEL_TRANSFERS

# Matches only names that are digests, because users keep folders such as data/corpus in the same
# bucket.
_SHARED_KEY = re.compile(r"sources/[0-9a-f]{64}\.zip$|data/[0-9a-f]{64}(?=/)")


def find(
    store: Store, *, older_than: float, ignoring: Set[str], log: LogFn
) -> dict[str, list[str]]:
    """Return each unused source zip or input, with the keys of its files.

    Nothing is returned if a job that may still run has not recorded what it uses.

    :param older_than: A Unix time. Anything written later is left out.
    :param ignoring: Ids of jobs that are about to be removed, whose uses do not count.
    """
    candidates = defaultdict(list)
    for key in (*store.list("sources"), *store.list("data")):
        if match := _SHARED_KEY.match(key):
            candidates[match[0]].append(key)
    unused = {}
    for shared, keys in candidates.items():
        if (info := store.describe(keys[0])) and info.created_at < older_than:
            unused[shared] = keys
    if not unused:
        return {}
    # Read the uses last: a job records a use before it checks whether the file exists.
    jobs = [JobFiles(store, job_id) for job_id in job_ids(store) - ignoring]
    with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
        for files, used in zip(jobs, pool.map(JobFiles.used, jobs), strict=True):
            if not used and _may_run(files):
                log(f"Leaving sources and inputs: {files.job_id} does not say which it needs.")
                return {}
            for shared in used:
                unused.pop(shared, None)
    return unused


def _may_run(files: JobFiles) -> bool:
    """Return whether the job has not ended, or will be restarted."""
    with suppress(UnreadableDocument):  # A job with unreadable documents cannot restart.
        if record := files.latest_record():
            outcome = files.outcome(record.attempt)
            return outcome is None or should_restart(record, outcome)
    return False
