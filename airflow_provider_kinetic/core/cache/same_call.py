"""Keeps a retry from finishing a job's shards with another call than the one that began them."""

from __future__ import annotations

from dataclasses import replace

from airflow_provider_kinetic.core.cache.entry import imported_files
from airflow_provider_kinetic.core.cache.inputs import Inputs, NoReliableKey
from airflow_provider_kinetic.core.cache.key import CacheKey, key_of_code
from airflow_provider_kinetic.core.config.data import Data
from airflow_provider_kinetic.core.payload.build import Payload
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles, read_or_none
from airflow_provider_kinetic.runtime.stores import Stores

# What Airflow's context has anew in each try.
_OF_THE_TRY = (
    *("try_number", "task_reschedule_count", "prev_start_date_success", "prev_end_date_success"),
    *("prev_data_interval_start_success", "prev_data_interval_end_success"),
)


class _PinnedInputs(Inputs):
    """Reads no ``Data``, which the job pins by itself, and paths only if the cache would."""

    def of_data(self, data: Data) -> str:
        return ""

    def of_text(self, text: str) -> str:
        return super().of_text(text) if self._payload.request.options.uses_cache else ""


def check(payload: Payload, files: JobFiles, stores: Stores, log: LogFn) -> None:
    """Note a call with ``Shards``, or raise if the job has begun on them with another."""
    name = f"{files.prefix}/call-key.json"
    try:
        key = key_of_code(payload, _PinnedInputs(payload, stores, log))
    except NoReliableKey:
        return
    earlier = read_or_none(files.store, CacheKey, name) if files.has_begun_shards() else None
    if earlier is None:
        files.store.write(name, key.to_json())
        return
    ignored = {f"the argument `{each}`" for each in _OF_THE_TRY}
    used = {f"the file {each}" for each in imported_files(files)}

    def what_counts(key: CacheKey) -> CacheKey:
        unused = {part for part in key.parts if part.endswith(".py")} - used
        counted = sorted(key.parts.keys() - unused - ignored)
        return replace(key, parts={part: key.parts[part] for part in counted})

    if changes := what_counts(key).differences_from(what_counts(earlier)):
        raise ConfigurationError(
            f"Since the job began on its shards, {changes}, so its outputs would mix two calls. "
            "Put that back, or clear the task to start afresh."
        )
