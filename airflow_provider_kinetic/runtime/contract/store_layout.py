"""The keys of a job's files in the store, and methods that read and write those files."""

from __future__ import annotations

import dataclasses
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.documents import Document, UnreadableDocument
from airflow_provider_kinetic.runtime.contract.protocol import (
    Activity,
    Cursor,
    FinalSummary,
    JobRecord,
    Result,
    SchedulingStatus,
)
from airflow_provider_kinetic.runtime.contract.store import Store, gone_error

DocumentT = TypeVar("DocumentT", bound=Document)

# The keys of records and log chunks. Other files, such as a .DS_Store, are ignored.
_RECORD_KEY = re.compile(r".*/\d+\.json")
_LOG_KEY = re.compile(r".*/\d+\.log")


TRIES_PREFIX = "tries"
INDEX_PREFIX = "job-index"


def try_key(try_id: str) -> str:
    """Return the key of the note of one try's job, given Airflow's id of that try."""
    return f"{TRIES_PREFIX}/{try_id}.json"


def job_ids(store: Store) -> set[str]:
    return store.folders("jobs")


def index_folder(ended_at: float | None) -> str:
    """Return the index's folder for the attempts that ended on a time's day, or are still open."""
    name = "open" if ended_at is None else time.strftime("%Y-%m-%d", time.gmtime(ended_at))
    return f"{INDEX_PREFIX}/{name}"


def source_key(digest: str) -> str:
    """Return the key of a source zip. Jobs with the same code share one zip."""
    return f"sources/{digest}.zip"


def data_prefix(digest: str) -> str:
    """Return the folder of an uploaded input. Jobs with the same data share one copy."""
    return f"data/{digest}"


def data_manifest_key(digest: str) -> str:
    """Return the key of the list of files in the last upload of one DAG's or script's folder."""
    return f"data-manifests/{digest}.json"


def cache_prefix(key: str) -> str:
    """Return the folder with a cache key's entry and leases."""
    return f"cache/{key}"


def task_key(task: str, name: str) -> str:
    """Return the key of a file that a task's runs hand on to each other."""
    return f"tasks/{task}/{name}"


def image_prefix(tag: str) -> str:
    """Return the folder with an image's build leases, source and logs."""
    return f"images/{tag}"


def read_or_none(store: Store, kind: type[DocumentT], key: str) -> DocumentT | None:
    """Return the document at a key, or None if it is missing or unreadable."""
    if data := store.read(key):
        with suppress(UnreadableDocument):
            return kind.from_json(data)
    return None


def last_number(store: Store, folder: str) -> int:
    """Return the highest number that names a file in a folder, or 0. Other files are ignored."""
    names = (key.rpartition("/")[2].removesuffix(".json") for key in store.list(folder))
    return max((int(name) for name in names if name.isdecimal()), default=0)


@dataclass(frozen=True)
class JobFiles:
    """One job's files in the store: records, results, logs, metrics and commits."""

    store: Store
    job_id: str

    @property
    def default_output_uri(self) -> str:
        return f"{self.store.uri}/{self.outputs_prefix}"

    @property
    def outputs_prefix(self) -> str:
        return f"outputs/{self.job_id}"

    @property
    def commits_prefix(self) -> str:
        return self._key("commits")

    @property
    def shards_prefix(self) -> str:
        """The state of a job's shards. A retry resumes from it, as from a commit."""
        return f"{self.commits_prefix}/shards"

    @property
    def prefix(self) -> str:
        return f"jobs/{self.job_id}"

    @property
    def provenance_prefix(self) -> str:
        """The folder with what made the outputs. It lasts as long as they do."""
        return f"provenance/{self.job_id}"

    @property
    def published_prefix(self) -> str:
        """The folder with the lists of files that attempts put in the output location."""
        return self._key("published")

    @property
    def saved_outputs_key(self) -> str:
        """The key of a successful job's ``SavedOutputs``."""
        return f"{self.provenance_prefix}/outputs.json"

    def attempt_key(self, attempt: int, name: str) -> str:
        """Return the key of a file or folder in one attempt's folder."""
        return self._key(f"attempt-{attempt}/{name}")

    def final_files_prefix(self, attempt: int, host: int) -> str:
        """Return the folder that holds a host's final files unless the attempt succeeds."""
        return self.attempt_key(attempt, f"files/{host}")

    def removed_prefix(self, attempt: int) -> str:
        """Return the folder for an attempt's files that a later one took out of the outputs."""
        return self.attempt_key(attempt, "files/removed")

    def imports_key(self, attempt: int, host: int) -> str:
        """Return the key of a host's ``ImportedModules``."""
        return f"{self.imports_prefix}/{attempt}-{host}.json"

    @property
    def imports_prefix(self) -> str:
        return self._key("imports")

    @property
    def premises_key(self) -> str:
        """The key of what a job with ``cache=`` took for granted when it was submitted."""
        return self._key("premises.json")

    def export_key(self, attempt: int) -> str:
        """Return the key of the attempt's ``CommitExport``."""
        return self.attempt_key(attempt, "last-commit.json")

    def commit_copy_prefix(self, attempt: int) -> str:
        """Return the folder for a last commit that cannot go to the output location.

        It is under the commits, so it is deleted with them if a later attempt succeeds.
        """
        return f"{self.commits_prefix}/after-attempt-{attempt}"

    def has_commits(self) -> bool:
        return bool(self.store.list(self.commits_prefix, 1))

    def has_begun_shards(self) -> bool:
        return bool(self.store.list(f"{self.shards_prefix}/blocks", 1))

    def mark_used(self, shared_key: str) -> None:
        """Record that the job needs a source zip or an input, which other jobs may share."""
        self.store.write(f"{self.provenance_prefix}/uses/{shared_key}", b"")

    def used(self) -> set[str]:
        """Return the shared keys that were passed to ``mark_used``."""
        folders = (f"{self.provenance_prefix}/uses", self._key("uses"))  # Older jobs have the last.
        return {key[len(each) + 1 :] for each in folders for key in self.store.list(each)}

    def create_or_read(self, key: str, proposal: bytes) -> bytes:
        """Write ``proposal`` unless the key exists, and return the key's content.

        The first writer wins, so all callers get the same value. It is safe to retry.
        """
        if self.store.create(key, proposal):
            return proposal
        return self.store.read(key) or b""

    def call_key(self, digest: str) -> str:
        """Return the key of the pickled function and its arguments."""
        return f"{self.provenance_prefix}/calls/{digest}.pickle"

    def write_record(self, record: JobRecord) -> None:
        """Store an attempt's record, unless the attempt already has one."""
        self.index(record.attempt, None)
        self.store.create(self._record_key(record.attempt), record.to_json())

    def index(self, attempt: int, ended_at: float | None) -> None:
        """List an attempt in the store's index, as open or under the time of its end."""
        name = f"{self.job_id}.{attempt}"
        open_key = f"{index_folder(None)}/{name}"
        if ended_at is None:
            self.store.write(open_key, b"")
            return
        if not 0 < ended_at < time.time():  # The job reported it, by its own clock.
            ended_at = time.time()
        self.store.write(f"{index_folder(ended_at)}/{int(ended_at)}.{name}", b"")
        self.store.delete(open_key)

    def latest_record(self) -> JobRecord | None:
        keys = list(filter(_RECORD_KEY.fullmatch, self.store.list(self._key("attempts"))))
        return self._read_record(max(keys)) if keys else None

    def record(self, attempt: int) -> JobRecord | None:
        return self._read_record(self._record_key(attempt))

    def write_result(self, attempt: int, host: int, result: Result) -> None:
        self.store.write(self.result_key(attempt, host), result.to_json())

    def result_key(self, attempt: int, host: int) -> str:
        return self.attempt_key(attempt, f"result-{host}.json")

    def result(self, attempt: int, host: int) -> Result | None:
        """Return one host's result, or None if the host has written none."""
        return self.read(Result, self.result_key(attempt, host))

    def settle(self, attempt: int, outcome: Result) -> Result:
        """Store an attempt's outcome and return the stored one. The first writer wins."""
        if self.store.create(self.outcome_key(attempt), outcome.to_json()):
            with suppress(KineticError):  # The index's next reader then closes the entry.
                self.index(attempt, outcome.last_moment)
            return outcome
        return self.outcome(attempt) or outcome

    def outcome(self, attempt: int) -> Result | None:
        """Return how the whole attempt ended, or None if no watcher has settled it."""
        return self.read(Result, self.outcome_key(attempt))

    def outcome_key(self, attempt: int) -> str:
        return self.attempt_key(attempt, "outcome.json")

    def value_key(self, attempt: int, host: int = 0) -> str:
        """Return the key of a host's pickled return value, which only a script's job has.

        Only the script reads it.
        """
        return self.attempt_key(attempt, f"value-{host}.pickle" if host else "value.pickle")

    def find_value(self, attempt: int, hosts: int) -> str | None:
        """Return the key of the lowest host's pickled value. A value of None is not stored."""
        keys = (self.value_key(attempt, host) for host in range(hosts))
        return next(filter(self.store.exists, keys), None)

    def all_keys(self) -> list[str]:
        """Return all keys in the job's folder, with the records last. Outputs are elsewhere."""
        records = self._key("attempts/")
        return sorted(self.store.list(self.prefix), key=lambda key: key.startswith(records))

    def write_log(self, attempt: int, host: int, first_line: int, text: bytes) -> None:
        """Store a chunk of a host's log, under the number of its first line."""
        self.store.write(f"{self.log_prefix(attempt, host)}/{first_line:012}.log", text)

    def read_log(self, attempt: int, host: int, after: int) -> Iterator[tuple[int, list[str]]]:
        """Yield a host's log after line ``after``, as chunks of (first line number, lines)."""
        keys = list(self.log_chunks(attempt, host))
        starts = list(map(first_line, keys))
        for index, (key, start) in enumerate(zip(keys, starts, strict=True)):
            if index + 1 < len(keys) and starts[index + 1] <= after + 1:
                continue  # The whole chunk is at or before line ``after``.
            lines = self.log_lines(key)
            skipped = max(0, after + 1 - start)
            if lines[skipped:]:
                yield start + skipped, lines[skipped:]

    def last_log_lines(self, attempt: int, host: int, count: int) -> tuple[list[str], int]:
        """Return the last ``count`` lines of a host's log, and how many lines it has."""
        starts = sorted(map(first_line, self.log_chunks(attempt, host)))
        lines: list[str] = []
        total = 0
        for start, chunk in self.read_log(attempt, host, max(starts, default=0) - count - 1):
            lines += chunk
            total = start + len(chunk) - 1
        return lines[max(0, len(lines) - count) :], total

    def log_chunks(self, attempt: int, host: int) -> dict[str, int]:
        """Return the key and size of each chunk of a host's log, in order."""
        sizes = self.store.list(self.log_prefix(attempt, host))
        return {key: sizes[key] for key in sorted(filter(_LOG_KEY.fullmatch, sizes))}

    def log_lines(self, chunk_key: str) -> list[str]:
        return (self.store.read(chunk_key) or b"").decode(errors="replace").split("\n")[:-1]

    def log_prefix(self, attempt: int, host: int) -> str:
        return self.attempt_key(attempt, f"log-{host}")

    def cursor_key(self, attempt: int, reader: str) -> str:
        """Return the key of one reader's position in the log."""
        return self.attempt_key(attempt, f"cursor-{reader}.json")

    def activity(self, attempt: int, hosts: int = 1) -> Activity:
        """Return host 0's stages, with each metric of the lowest of ``hosts`` that logs it."""
        activity = self._read_or_default(Activity, self.activity_key(attempt))
        keys = self.store.list(self.attempt_key(attempt, "activities")) if hosts > 1 else {}
        for key in sorted(keys):
            other = self._read_or_default(Activity, key)
            added = {name: other.curves[name] for name in sorted(other.logged - activity.logged)}
            activity = dataclasses.replace(activity, curves=activity.curves | added)
        return activity

    def activity_key(self, attempt: int, host: int = 0) -> str:
        return self.attempt_key(attempt, f"activities/{host:05}.json" if host else "activity.json")

    def points_key(self, attempt: int, chunk: int, host: int = 0) -> str:
        """Return the key of one chunk of a host's full-resolution metrics."""
        folder = f"metrics-{host}" if host else "metrics"
        return self.attempt_key(attempt, f"{folder}/{chunk:09}.json")

    def usage_key(self, attempt: int, host: int) -> str:
        """Return the key of a host's resource use."""
        return self.attempt_key(attempt, f"usage-{host}.json")

    def question_key(self, attempt: int) -> str:
        """Return the key of the latest question to the attempt's hosts, as for their stacks."""
        return self.attempt_key(attempt, "survey/question.json")

    def answer_key(self, attempt: int, host: int) -> str:
        return self.attempt_key(attempt, f"survey/{host}.json")

    def debugger_key(self, attempt: int) -> str:
        return self.attempt_key(attempt, "debugger.json")

    def write_scheduling_status(self, attempt: int, scheduling_status: SchedulingStatus) -> None:
        self.store.write(self.attempt_key(attempt, "sighting.json"), scheduling_status.to_json())

    def scheduling_status(self, attempt: int) -> SchedulingStatus:
        return self._read_or_default(SchedulingStatus, self.attempt_key(attempt, "sighting.json"))

    def write_final_summary(self, attempt: int, final_summary: FinalSummary) -> None:
        self.store.write(self.attempt_key(attempt, "ending.json"), final_summary.to_json())

    def final_summary(self, attempt: int) -> FinalSummary:
        return self._read_or_default(FinalSummary, self.attempt_key(attempt, "ending.json"))

    def read(self, kind: type[DocumentT], key: str) -> DocumentT | None:
        """Return the document at a key, or None if there is none. Raise if it is unreadable."""
        data = self.store.read(key)
        return None if data is None else kind.from_json(data, f"{self.store.uri}/{key}")

    def require(self, kind: type[DocumentT], key: str) -> DocumentT:
        """Return the document at a key, and raise ``KineticError`` if there is none."""
        if (document := self.read(kind, key)) is None:
            raise gone_error(self.store, key)
        return document

    def _record_key(self, attempt: int) -> str:
        return self._key(f"attempts/{attempt:06}.json")

    def _key(self, name: str) -> str:
        return f"{self.prefix}/{name}"

    def _read_record(self, key: str) -> JobRecord | None:
        record = self.read(JobRecord, key)
        # Jobs can write to the store, so a stored id could point a watcher at another job.
        return record and dataclasses.replace(record, job_id=self.job_id)

    def _read_or_default(self, kind: type[DocumentT], key: str) -> DocumentT:
        """Return the document at a key, or an empty one if it is missing or unreadable.

        These documents are only informational, so a damaged one must not hide the others.
        """
        return read_or_none(self.store, kind, key) or kind()


def first_line(log_key: str) -> int:
    """Return the number of the first line in a chunk of a log."""
    return int(log_key.rpartition("/")[2].removesuffix(".log"))


def read_cursor(store: Store, key: str, hosts: int, log: Callable[[str], None]) -> list[int]:
    """Return the number of the last line shown for each host, and for any that replaced one.

    A cursor is only a bookmark, so a damaged one is treated as the start of the log.
    """
    if (stored := store.read(key)) is not None:
        with suppress(UnreadableDocument):
            if len(lines := Cursor.from_json(stored).lines) >= hosts:
                return lines
        log(f"[{store.uri}/{key} is damaged, so the log is shown from its start]")
    return [0] * hosts
