"""Looking a call up in the cache: reusing an earlier result, or saying why it runs again."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.cache.entry import (
    CacheEntry,
    Premises,
    entry_key,
    listing_digest,
    what_changed,
)
from airflow_provider_kinetic.core.cache.inputs import NoReliableKey
from airflow_provider_kinetic.core.cache.key import CacheKey, key_of
from airflow_provider_kinetic.core.cache.lease import DuplicateCall, Leases
from airflow_provider_kinetic.core.config.identity import task_digest
from airflow_provider_kinetic.core.payload.build import Payload
from airflow_provider_kinetic.core.provenance import documents, recording
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord, Result, ShardPlan
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, read_or_none, task_key
from airflow_provider_kinetic.runtime.stores import Stores

_FIRST_CALL = "the cache has no earlier call of this task"


@dataclass(frozen=True)
class Miss:
    """Why a call must run. If its result may be cached, its key and the number of its lease."""

    reason: str
    key: str | None = None
    lease: int = 0
    # For a call with ``Shards``, their plan with what it takes to reuse some.
    shards: ShardPlan | None = None

    @property
    def note(self) -> str:
        return self.reason if self.reason == _FIRST_CALL else f"ran again: {self.reason}"


@dataclass(frozen=True)
class Lookup:
    """One try's search of the cache."""

    files: JobFiles
    payload: Payload
    stores: Stores
    # Returns the leases of a key.
    leases: Callable[[str], Leases]
    log: LogFn

    async def run(self) -> JobRecord | Miss:
        """Return the record of a hit, or take the lease for a miss. May raise ``DuplicateCall``."""
        request, files = self.payload.request, self.files
        try:
            key, premises = await in_thread(key_of, self.payload, self.stores, self.log)
        except NoReliableKey as error:
            return Miss(str(error))
        earlier = await in_thread(files.latest_record)
        attempt = earlier.attempt + 1 if earlier else 1
        leases, has_seen_no_holder, number = self.leases(key.digest), False, 0
        while True:
            entry = await in_thread(self._entry, key, premises)
            if isinstance(entry, CacheEntry):
                await in_thread(self._replace_last_key, key)
                return await in_thread(self._reuse, entry, attempt)
            # The entry is read once more after the lease, as its holder may have just succeeded.
            if has_seen_no_holder and await leases.take(number + 1, files.job_id, attempt):
                break
            number, holder = await leases.holder()
            if holder and holder != files.job_id and not request.refreshes_cache:
                raise DuplicateCall(key.digest, holder)
            has_seen_no_holder = True
        last_key = await in_thread(self._replace_last_key, key)
        reason = entry or _reason_for_no_entry(key, last_key)
        if await in_thread(self._resumes_other_call, earlier, key, premises):
            await leases.give_up(number + 1)
            return Miss(f"{reason}; it resumes another call's checkpoint, so it is not cached")
        await in_thread(files.store.write, files.premises_key, premises.to_json())
        return Miss(reason, key.digest, number + 1, await in_thread(self._shards, key, premises))

    def _shards(self, key: CacheKey, premises: Premises) -> ShardPlan | None:
        request, plan = self.payload.request, self.payload.shards
        limit, since = request.options.cache, 0.0
        # A clear after a failure, or with other shards, is no wish to repeat what went well.
        if request.refreshes_cache and self.files.store.exists(entry_key(key.digest)):
            since = time.time()
        elif isinstance(limit, timedelta):
            since = time.time() - limit.total_seconds()
        return plan and replace(
            plan, cache_key=key.digest_for_shards, dag_files=premises.dag_files, reuses_since=since
        )

    def _resumes_other_call(
        self, earlier: JobRecord | None, key: CacheKey, premises: Premises
    ) -> bool:
        if earlier is None:
            return False
        stored = read_or_none(self.files.store, Premises, self.files.premises_key)
        return (earlier.cache_key, stored) != (key.digest, premises) and self.files.has_commits()

    def _entry(self, key: CacheKey, premises: Premises) -> CacheEntry | str:
        """Return the key's entry, or else why it cannot be used: '' if there is none."""
        if self.payload.request.refreshes_cache:
            return "the task was cleared"
        try:
            entry = self.files.read(CacheEntry, entry_key(key.digest))
        except UnreadableDocument:
            return "the cache's entry cannot be read"
        return (self._problem_with(entry, premises) or entry) if entry else ""

    def _problem_with(self, entry: CacheEntry, premises: Premises) -> str:
        request, origin = self.payload.request, JobFiles(self.files.store, entry.origin.job_id)
        age, limit = timedelta(seconds=time.time() - entry.origin.ended_at), request.options.cache
        if isinstance(limit, timedelta) and age > limit:
            return f"the result of {origin.job_id} is older than {limit}"
        for name, digest in entry.modules:
            if premises.dag_files.get(name) != digest:
                return f"the file {name} changed"
        if entry.has_pickle and not origin.find_value(entry.attempt, entry.hosts):
            return f"the result of {origin.job_id} has been pruned"
        if not request.capabilities.may_open(entry.output_uri):
            return "the cache's entry cannot be read"
        try:
            outputs = self.stores.open(entry.output_uri)
            if entry.listing is not None and entry.listing != listing_digest(outputs):
                return f"the outputs of {origin.job_id} may have changed"
            return what_changed(entry.outputs, outputs, origin.job_id)
        except ConfigurationError as error:
            return f"the outputs of {origin.job_id} cannot be checked ({str(error).rstrip('.')})"

    def _reuse(self, entry: CacheEntry, attempt: int) -> JobRecord:
        """Store an attempt that has ended with the entry's result, and return its record."""
        files, owner = self.files, self.payload.request.identity.owner
        is_same_dag = entry.origin.owner.get("dag_id") == owner.get("dag_id")
        record = self.payload.request.new_record(
            job_id=files.job_id,
            attempt=attempt,
            output_uri=entry.output_uri,
            accelerator=entry.accelerator,
            chips=0,
            inputs=entry.inputs,
            has_console=entry.has_console,
            origin=entry.origin,
            cache_note=entry.origin.note(names_task=is_same_dag),
        )
        if entry.has_pickle:
            origin, number = JobFiles(files.store, entry.origin.job_id), entry.attempt
            source = origin.find_value(number, entry.hosts) or origin.value_key(number)
            files.store.copy(files.value_key(attempt), files.store, source, replace=True)
        if entry.activity.curves:
            files.store.write(files.activity_key(attempt), entry.activity.to_json())
        documents.write(files, recording.of_cache_hit(self.payload, record))
        files.write_record(record)
        files.settle(attempt, Result(value=entry.value, ended_at=time.time()))
        return record

    def _replace_last_key(self, key: CacheKey) -> CacheKey | None:
        """Save the key for the task's next miss to compare with, and return the one before."""
        name = task_key(task_digest(self.payload.request.identity.owner), "last-key.json")
        last = read_or_none(self.files.store, CacheKey, name)
        if last != key:
            self.files.store.write(name, key.to_json())
        return last


def _reason_for_no_entry(key: CacheKey, last_key: CacheKey | None) -> str:
    if last_key is None:
        return _FIRST_CALL
    return key.differences_from(last_key) or "the last identical call left no result"
