"""Finding the source zips and uploaded inputs that no job in the store uses."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from airflow_provider_kinetic.core.monitor.outcome import restarts
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, job_ids
from airflow_provider_kinetic.runtime.stores.transfer import PARALLEL_TRANSFERS

# Only names that are digests, as people keep folders such as data/corpus in the same bucket.
_SHARED_KEY = re.compile(r"sources/[0-9a-f]{64}\.zip$|data/[0-9a-f]{64}(?=/)")


def find(
    store: Store, *, older_than: float, ignoring: Set[str], log: LogFn
) -> dict[str, list[str]]:
    """Return the keys of each one that was written before a time.

    :param ignoring: Jobs that are about to be removed.
    """
    candidates = defaultdict(list)
    for key in (*store.list("sources"), *store.list("data")):
        if match := _SHARED_KEY.match(key):
            candidates[match[0]].append(key)
    old = {}
    for shared, keys in candidates.items():
        if (found := store.describe(keys[0])) and found.created_at < older_than:
            old[shared] = keys
    if not old:
        return {}
    # Last, as a job marks what it uses before it looks whether that is there.
    jobs = [JobFiles(store, job_id) for job_id in job_ids(store) - ignoring]
    with ThreadPoolExecutor(PARALLEL_TRANSFERS) as pool:
        for files, used in zip(jobs, pool.map(JobFiles.used, jobs), strict=True):
            if not used and _may_run(files):
                log(f"Leaving sources and inputs: {files.job_id} does not say which it needs.")
                return {}
            for shared in used:
                old.pop(shared, None)
    return old


def _may_run(files: JobFiles) -> bool:
    with suppress(UnreadableDocument):  # Nothing can restart such a job.
        if record := files.latest_record():
            outcome = files.outcome(record.attempt)
            return outcome is None or restarts(record, outcome)
    return False
