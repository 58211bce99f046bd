"""Finding which earlier jobs' ``output_dir()`` a job has files of, so that their paths work."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import PurePosixPath

from airflow_provider_kinetic.core.config.identity import JOB_ID
from airflow_provider_kinetic.core.provenance import documents, producers
from airflow_provider_kinetic.runtime.contract import hub
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import EarlierOutputs, Input, JobRecord
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.stores import Stores, is_bucket_uri

# A job may have written the records that are read here, so what they say is bounded and checked.
_MOST_RESUMED = 20
_MOST_LOCAL_HOSTS = 16


def find(
    inputs: Sequence[Input],
    record: JobRecord,
    files: JobFiles,
    stores: Stores,
    known: producers.Known,
) -> list[EarlierOutputs]:
    """Return where the job has files of the jobs that made its inputs, or that it resumes."""
    if not inputs and not record.resumed_from:
        return []
    sources = {s.uri: s.source for s in inputs if not s.digest and not hub.is_data_set(s.uri)}
    makers = producers.find(dict.fromkeys(sources, True), files.store, stores, known)

    def in_input(uri: str) -> list[EarlierOutputs]:
        found, own = [], _as_path(uri)
        for maker in makers[uri]:
            for job_id, hosts, _ in (chain := list(_resumed_chain(files, maker))):
                outputs = _as_path(chain[0][2])  # The maker's outputs have the others' files too.
                if own.is_relative_to(outputs) and ".." not in own.parts:
                    name = str(own.relative_to(outputs))
                    found.append(EarlierOutputs(job_id, hosts, sources[uri], name=name))
                elif outputs.is_relative_to(own):
                    inner = str(outputs.relative_to(own))
                    found.append(EarlierOutputs(job_id, hosts, sources[uri], inner=inner))
        return found

    resumed = _resumed_chain(files, record.resumed_from.job_id if record.resumed_from else None)
    with ThreadPoolExecutor(16) as pool:
        of_inputs = [each for found in pool.map(in_input, sources) for each in found]
    return [*of_inputs, *(EarlierOutputs(job_id, hosts) for job_id, hosts, _ in resumed)]


def _resumed_chain(files: JobFiles, job_id: str | None) -> Iterator[tuple[str, int, str]]:
    """Yield the id, hosts and output location of a job, of the one that it resumed, and so on."""
    with suppress(UnreadableDocument):
        for _ in range(_MOST_RESUMED):
            if not job_id or not re.fullmatch(JOB_ID, job_id) or job_id == files.job_id:
                return
            other = JobFiles(files.store, job_id)
            if record := other.latest_record():
                yield job_id, min(record.hosts, _MOST_LOCAL_HOSTS), record.output_uri
                job_id = record.resumed_from.job_id if record.resumed_from else None
            elif provenance := documents.read(other):  # The records have been pruned.
                yield job_id, 1, provenance.output_uri
                job_id = provenance.resumed_from.job_id if provenance.resumed_from else None
            else:
                return


def _as_path(uri: str) -> PurePosixPath:
    return PurePosixPath(uri if is_bucket_uri(uri) else os.path.realpath(uri))
