"""Starting a job that has ``cache=``: reusing an earlier result, or saying why it runs again."""

from __future__ import annotations

import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from airflow_provider_kinetic.core.aio import in_thread, retry_async
from airflow_provider_kinetic.core.cache.entry import CacheEntry, entry_key
from airflow_provider_kinetic.core.cache.key import CacheKey, key_of
from airflow_provider_kinetic.core.cache.lease import Leases
from airflow_provider_kinetic.core.cache.values import NoReliableKey
from airflow_provider_kinetic.core.client import Client
from airflow_provider_kinetic.core.config.identity import task_digest
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.core.submit.payload import Payload, build_payload
from airflow_provider_kinetic.core.submit.request import Request
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord, Result
from airflow_provider_kinetic.runtime.contract.retry import REQUEST_POLICY, LogFn
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, read_or_none, task_key
from airflow_provider_kinetic.runtime.stores.local_files import digest_of

_FIRST_CALL = "the cache has no earlier call of this task"


@dataclass(frozen=True)
class DuplicateCall:
    """Another job that is running the same call now."""

    key: str
    job_id: str


@dataclass(frozen=True)
class _Miss:
    """Why the call must run. If its result may be cached, the key and the lease that it holds."""

    reason: str
    key: str | None = None
    lease: int = 0


async def start(
    client: Client, job: Job, request: Request, log: LogFn
) -> JobRecord | DuplicateCall:
    """Like ``Client.start``. After a hit the record has an ``origin``, and the job has ended."""
    if adopted := await client.adopt(job, log):
        return adopted
    packaged = await in_thread(build_payload, request, log)
    lookup = _Lookup(client, job.files, packaged, log)
    found = await retry_async(lookup.run, log, REQUEST_POLICY)
    if isinstance(found, JobRecord):
        log(f"Cache hit: {found.cache_note}; outputs: {found.output_uri}")
    elif isinstance(found, DuplicateCall):
        log(f"Waiting for {found.job_id}, which is running an identical call")
    if not isinstance(found, _Miss):
        return found
    note = found.reason if found.reason == _FIRST_CALL else f"ran again: {found.reason}"
    log(f"Cache miss; {note}")
    try:
        return await client.submit(job, packaged, log, cache_key=found.key, cache_note=note)
    except BaseException:
        if found.key:
            with suppress(KineticError):  # The lease expires anyway.
                await Leases(client, found.key).give_up(found.lease)
        raise


@dataclass(frozen=True)
class _Lookup:
    """One try's search of the cache."""

    client: Client
    files: JobFiles
    package: Payload
    log: LogFn

    async def run(self) -> JobRecord | DuplicateCall | _Miss:
        request, files = self.package.request, self.files
        try:
            key = await in_thread(key_of, self.package, self.client.stores, self.log)
        except NoReliableKey as error:
            return _Miss(str(error))
        earlier = await in_thread(files.latest_record)
        attempt = earlier.attempt + 1 if earlier else 1
        leases, has_seen_no_holder, number = Leases(self.client, key.digest), False, 0
        while True:
            entry = "the task was cleared" if request.refreshes_cache else await self._entry(key)
            if isinstance(entry, CacheEntry):
                await in_thread(self._replace_last_key, key)
                return await in_thread(self._reuse, entry, attempt)
            # The entry is read once more after the lease, as its holder may have just succeeded.
            if has_seen_no_holder and await leases.take(number + 1, files.job_id, attempt):
                break
            number, holder = await leases.holder()
            if holder not in (None, files.job_id) and not request.refreshes_cache:
                return DuplicateCall(key.digest, str(holder))
            has_seen_no_holder = True
        last_key = await in_thread(self._replace_last_key, key)
        reason = entry or _reason_for_no_entry(key, last_key)
        if earlier and earlier.cache_key != key.digest and await in_thread(self.files.has_commits):
            await leases.give_up(number + 1)
            return _Miss(f"{reason}; it resumes another call's checkpoint, so it is not cached")
        return _Miss(reason, key.digest, number + 1)

    async def _entry(self, key: CacheKey) -> CacheEntry | str:
        """Return the key's entry, or else why it cannot be used: '' if there is none."""
        try:
            entry = await in_thread(self.files.read, CacheEntry, entry_key(key.digest))
        except UnreadableDocument:
            return "the cache's entry cannot be read"
        return (await in_thread(self._problem_with, entry, key) or entry) if entry else ""

    def _problem_with(self, entry: CacheEntry, key: CacheKey) -> str:
        request, origin = self.package.request, JobFiles(self.files.store, entry.origin.job_id)
        age, limit = timedelta(seconds=time.time() - entry.origin.ended_at), request.options.cache
        if isinstance(limit, timedelta) and age > limit:
            return f"the result of {origin.job_id} is older than {limit}"
        for name, digest in entry.modules:
            path = self.package.files.get(name)
            if not key.has_module(name) and (path is None or digest_of(path) != digest):
                return f"the module {name} changed"
        if entry.has_pickle and not origin.find_value(entry.attempt, entry.hosts):
            return f"the result of {origin.job_id} has been pruned"
        if not request.capabilities.may_open(entry.output_uri):
            return "the cache's entry cannot be read"
        try:
            return entry.what_changed(self.client.stores.open(entry.output_uri))
        except ConfigurationError as error:
            return f"the outputs of {origin.job_id} cannot be checked ({str(error).rstrip('.')})"

    def _reuse(self, entry: CacheEntry, attempt: int) -> JobRecord:
        """Store an attempt that has ended with the entry's result, and return its record."""
        files = self.files
        record = self.package.request.new_record(
            job_id=files.job_id,
            attempt=attempt,
            output_uri=entry.output_uri,
            accelerator=entry.accelerator,
            chips=0,
            inputs=entry.inputs,
            has_console=entry.has_console,
            origin=entry.origin,
            cache_note=f"reused the result of {entry.origin}",
        )
        if entry.has_pickle:
            origin = JobFiles(files.store, entry.origin.job_id)
            source = origin.find_value(entry.attempt, entry.hosts) or origin.value_key(
                entry.attempt
            )
            files.store.copy(files.value_key(attempt), files.store, source, replace=True)
        if entry.activity.curves:
            files.store.write(files.activity_key(attempt), entry.activity.to_json())
        files.write_record(record)
        files.settle(attempt, Result(value=entry.value, ended_at=time.time()))
        return record

    def _replace_last_key(self, key: CacheKey) -> CacheKey | None:
        """Save the key for the task's next miss to compare with, and return the one before."""
        name = task_key(task_digest(self.package.request.identity.owner), "last-key.json")
        last = read_or_none(self.files.store, CacheKey, name)
        if last != key:
            self.files.store.write(name, key.to_json())
        return last


def _reason_for_no_entry(key: CacheKey, last_key: CacheKey | None) -> str:
    if last_key is None:
        return _FIRST_CALL
    return key.differences_from(last_key) or "the last identical call left no result"
