"""``resume_from=``: finding an earlier job's files, and making them a new job's first commit.

They are copied before the job is submitted. So it restores them as a restart would, and from then
on needs nothing of the earlier job.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, replace

from airflow_provider_kinetic.core.backends.base import Capabilities
from airflow_provider_kinetic.core.config.identity import JOB_ID, digest
from airflow_provider_kinetic.core.config.options import PREVIOUS
from airflow_provider_kinetic.core.payload.request import Request
from airflow_provider_kinetic.core.provenance import documents
from airflow_provider_kinetic.core.submit import earlier_jobs
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract import shards
from airflow_provider_kinetic.runtime.contract.protocol import ResumePoint
from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.contract.store import Attributes, Meter, Store
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.outputs import manifests
from airflow_provider_kinetic.runtime.outputs.manifests import (
    CommitId,
    Entry,
    Kind,
    Manifest,
    SavedOutputs,
    Tree,
    files_of,
)
from airflow_provider_kinetic.runtime.outputs.working_directory import is_from_input
from airflow_provider_kinetic.runtime.stores import Stores
from airflow_provider_kinetic.runtime.stores.transfer import delete_all, stored_digest, transfer

_FILES = "commits/files/0-0"


@dataclass(frozen=True)
class Seed:
    """The files that a job starts with: each host's part, with keys in ``source``."""

    source: Store
    parts: list[Manifest]
    job_id: str | None = None
    commit: int | None = None
    # Whether there is one part, which suits any number of hosts.
    is_solo: bool = False
    # A file that was stored after this time may not be the one that the parts list.
    checked_until: float = float("inf")

    @property
    def point(self) -> ResumePoint:
        trees = [sorted((n, e.content) for n, e in part.files.items()) for part in self.parts]
        return ResumePoint(self.job_id, self.source.uri, self.commit, digest(trees))

    @property
    def _stored(self) -> dict[str, Entry]:
        return {e.key: e for part in self.parts for e in files_of(part.files).values()}

    def check(self, log: LogFn) -> None:
        """Raise unless the source still has every file."""
        stored, lost = self._stored, set()

        def check(key: str, meter: Meter) -> None:
            info, entry = self.source.describe(key), stored[key]
            is_there = info is not None and info.size == entry.size
            if is_there and info and info.created_at > self.checked_until:
                is_there = stored_digest(self.source, key, meter) == entry.digest
            if not is_there:
                lost.add(key)

        transfer(check, {key: entry.size for key, entry in stored.items()}, log)
        if names := {n for part in self.parts for n, e in part.files.items() if e.key in lost}:
            raise ConfigurationError(
                f"The job cannot resume from {self.point}: {manifests.format_names(names)} has "
                "changed or is gone. Choose another job, or remove resume_from= to start afresh."
            )

    def copy_to(self, files: JobFiles, log: LogFn) -> None:
        """Store the files as a commit of the job's attempt 0, which comes before all others."""
        by_digest = {entry.digest: entry for entry in self._stored.values()}
        last = max((e.attempt for part in self.parts for e in part.files.values()), default=0)

        def copy(name: str, meter: Meter) -> None:
            key = f"{files.prefix}/{_FILES}/{name}"
            files.store.copy(key, self.source, by_digest[name].key, replace=True, meter=meter)

        def as_older(entry: Entry) -> Entry:
            """Keep the order of the earlier job's writes, and put them before the new job's."""
            first = entry.first and (entry.first[0] - last, entry.first[1], entry.first[2])
            key = entry.key and f"{_FILES}/{entry.digest}"
            return replace(entry, attempt=entry.attempt - last, first=first, key=key)

        # An earlier try may have died here, with other files.
        delete_all(files.store, files.store.list(f"{files.commits_prefix}/manifests"), log)
        transfer(copy, {name: entry.size for name, entry in by_digest.items()}, log)
        commit = CommitId(attempt=0, round=0, solo=int(self.is_solo))
        for host, part in enumerate(self.parts):
            tree = {n: as_older(e) for n, e in part.files.items() if not is_from_input(n, e)}
            key = manifests.manifest_key(files, commit, host, len(self.parts))
            files.store.write(key, replace(part, files=tree, code="").to_json())


def choose(
    request: Request, files: JobFiles, stores: Stores, log: LogFn
) -> tuple[ResumePoint | None, Seed | None]:
    """Return what a job resumes from, and the files to copy unless an earlier try has."""
    value = request.options.resume_source
    earlier = files.latest_record()
    if earlier and manifests.last_complete(manifests.list_commits(files, earlier.hosts)):
        return earlier.resumed_from, None
    if value is None:
        with suppress(KineticError):
            seed = None if earlier else _previous(request, files, stores)
            if seed and seed.commit is not None:
                log(
                    f"This job starts afresh, and not from {seed.point}, made before the task was "
                    f'cleared. To go on after a clear, give the task resume_from="{PREVIOUS}"; '
                    f'resume_from="{seed.job_id}" names that very commit.'
                )
        return None, None
    if value == PREVIOUS and "dag_id" not in request.identity.owner:
        raise ConfigurationError(
            f'resume_from="{PREVIOUS}" is for a task that is cleared; give a script a job\'s id.'
        )
    if value != PREVIOUS:
        seed = find(value, files, stores, request.capabilities, log)
    elif seed := _previous(request, files, stores):
        seed.check(log)
    else:
        if request.refreshes_cache:
            log(
                "This job starts afresh, as no earlier one of the task instance has a commit or "
                "has succeeded. To start from what a failed one left, give resume_from= its id."
            )
        return None, None
    hosts = {each.hardware.hosts for each in request.options.per_accelerator}
    names = manifests.conflicts(manifests.without_work(part.files) for part in seed.parts)
    if names and len(seed.parts) not in hosts:
        raise ConfigurationError(
            f"Only a job of {len(seed.parts)} hosts can resume from {seed.point}, as each has its "
            f"own {manifests.format_names(names)}; run it on as many, or remove resume_from=."
        )
    return seed.point, seed


def find(
    value: str, files: JobFiles, stores: Stores, capabilities: Capabilities, log: LogFn
) -> Seed:
    """Return the checked files that a job's id or a location names, in the store of ``files``."""
    store, seed = files.store, None
    if re.fullmatch(JOB_ID, value):
        earlier = JobFiles(store, value)
        seed = _of_job(earlier, stores, capabilities) or _left_by(earlier, stores, log)
        problem = f"no job with a commit or outputs in {store.uri}"
    else:
        own = re.fullmatch(rf"{re.escape(store.uri)}/outputs/({JOB_ID})(/.*)?", value)
        if own and store.exists(JobFiles(store, own[1]).saved_outputs_key):
            if own[2]:
                raise ConfigurationError(
                    f"resume_from={value!r} is only a part of a job's outputs; give {own[1]!r}, or "
                    "pass it to the function as Data."
                )
            return find(own[1], files, stores, capabilities, log)
        seed, problem = _of_location(stores.open(value), log), "no folder with files"
    if seed is None:
        raise ConfigurationError(
            f"resume_from={value!r} names {problem}; give a job's id from `airflow kinetic jobs "
            "list --all`, or the URI of its output_dir."
        )
    seed.check(log)
    return seed


def _previous(request: Request, files: JobFiles, stores: Stores) -> Seed | None:
    """Return the files of the task instance's last job that succeeded or made a commit."""
    jobs = earlier_jobs.before_clear(files.store, request.identity)
    return next(filter(None, (_of_job(job, stores, request.capabilities) for job in jobs)), None)


def _of_job(files: JobFiles, stores: Stores, capabilities: Capabilities) -> Seed | None:
    """Return a successful job's outputs, or else its last commit."""
    record = files.latest_record()
    if record and record.origin:
        files, record = JobFiles(files.store, record.origin.job_id), None
    if files.store.list(shards.listings_prefix(files), 1):
        return None  # Its list of outputs lacks the shards' files, and it has no commit.
    outcome = record and files.outcome(record.attempt)
    listed = files.store.describe(files.saved_outputs_key)
    saved = listed and files.read(SavedOutputs, listed.key)
    if listed and saved and capabilities.may_open(saved.uri) and not (outcome and outcome.failure):
        # A pod may have written the URI, so from elsewhere only files that it knew are copied.
        until = listed.created_at if saved.uri == files.default_output_uri else 0.0
        return Seed(stores.open(saved.uri), saved.parts, files.job_id, checked_until=until)
    commit = record and manifests.last_complete(manifests.list_commits(files, record.hosts))
    if not commit or (outcome and not outcome.failure):
        return None
    parts, source = manifests.read_parts(files, commit), f"{files.store.uri}/{files.prefix}"
    return Seed(stores.open(source), parts, files.job_id, parts[0].number, bool(commit.id.solo))


def _left_by(files: JobFiles, stores: Stores, log: LogFn) -> Seed | None:
    """Return what an ended job has in its default location, as after a failure with no commit."""
    record = files.latest_record()
    if record and files.outcome(record.attempt) is None:
        return None
    ending = None if record else documents.read_ending(files)
    if ending and ending.state != "success":
        raise ConfigurationError(
            f"{files.job_id} did not succeed, and a prune has removed its commits. What it left "
            f"may be half-written; if it is whole, give resume_from= its folder, which may be in "
            f"{files.default_output_uri}."
        )
    producer = JobFiles(files.store, record.origin.job_id) if record and record.origin else files
    seed = _of_location(stores.open(producer.default_output_uri), log)
    return seed and replace(seed, job_id=producer.job_id)


def _of_location(location: Store, log: LogFn) -> Seed | None:
    """Return all the files in a location. No list has their digests, so each is read."""
    blank = Entry(kind=Kind.FOLDER, host=0, attempt=0, round=0)
    sizes, tree = location.list(""), Tree()

    def add(key: str, meter: Meter) -> None:
        if key.endswith("/"):
            tree[key[:-1]] = blank
            return
        info = location.describe(key)
        times, _, is_executable = (info and info.attributes) or Attributes()
        tree[key] = replace(
            blank,
            kind=Kind.FILE,
            key=key,
            size=sizes[key],
            digest=stored_digest(location, key, meter),
            mode=0o755 if is_executable else 0o644,
            mtime_ns=times[0] if times else None,
        )

    folders = {parent for key in sizes for parent in manifests.parents(key.rstrip("/"))}
    sizes.pop("", None)  # A console makes this object for the folder itself.
    if odd := [k for k in sizes if k in folders or {"", ".", ".."} & {*k.rstrip("/").split("/")}]:
        raise ConfigurationError(
            f"{manifests.format_names(odd)} in {location.uri} cannot become a file; rename it."
        )
    transfer(add, sizes, log)
    part = Manifest(files=dict.fromkeys(folders, blank) | tree)
    return Seed(location, [part], is_solo=True) if files_of(tree) else None
