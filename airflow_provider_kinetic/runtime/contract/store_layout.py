"""Where a job's files lie in the store."""

from __future__ import annotations

import dataclasses
import re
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
from airflow_provider_kinetic.runtime.contract.store import Store

DocumentT = TypeVar("DocumentT", bound=Document)

# Other files, such as a file manager's .DS_Store, are passed over.
_RECORD_KEY = re.compile(r".*/\d+\.json")
_LOG_KEY = re.compile(r".*/\d+\.log")


def job_ids(store: Store) -> set[str]:
    return store.folders("jobs")


def source_key(digest: str) -> str:
    return f"sources/{digest}.zip"


def data_prefix(digest: str) -> str:
    return f"data/{digest}"


def image_prefix(tag: str) -> str:
    return f"images/{tag}"


@dataclass(frozen=True)
class JobFiles:
    store: Store
    job_id: str

    @property
    def default_output_uri(self) -> str:
        return f"{self.store.uri}/outputs/{self.job_id}"

    @property
    def commits_prefix(self) -> str:
        return self._key("commits")

    @property
    def prefix(self) -> str:
        return f"jobs/{self.job_id}"

    @property
    def published_prefix(self) -> str:
        return self._key("published")

    def attempt_key(self, attempt: int, name: str) -> str:
        return self._key(f"attempt-{attempt}/{name}")

    def kept_prefix(self, attempt: int, host: int) -> str:
        """Return the folder that has a host's files until, or unless, the attempt succeeds."""
        return self.attempt_key(attempt, f"files/{host}")

    def export_key(self, attempt: int) -> str:
        return self.attempt_key(attempt, "last-commit.json")

    def mark_used(self, shared_key: str) -> None:
        """Note that the job needs a source zip or an input that other jobs may share."""
        self.store.write(self._key(f"uses/{shared_key}"), b"")

    def used(self) -> set[str]:
        return {key.removeprefix(self._key("uses/")) for key in self.store.list(self._key("uses"))}

    def decide(self, key: str, proposal: bytes) -> bytes:
        """Return the first proposal that anyone made for a key. It is safe to repeat."""
        if self.store.create(key, proposal):
            return proposal
        return self.store.read(key) or b""

    def call_key(self, digest: str) -> str:
        return self._key(f"calls/{digest}.pickle")

    def write_record(self, record: JobRecord) -> None:
        self.store.create(self._record_key(record.attempt), record.to_json())

    def latest_record(self) -> JobRecord | None:
        keys = list(filter(_RECORD_KEY.fullmatch, self.store.list(self._key("attempts"))))
        return self._read_record(max(keys)) if keys else None

    def record(self, attempt: int) -> JobRecord | None:
        return self._read_record(self._record_key(attempt))

    def write_result(self, attempt: int, host: int, result: Result) -> None:
        self.store.write(self._result_key(attempt, host), result.to_json())

    def result(self, attempt: int, host: int) -> Result | None:
        return self.read(Result, self._result_key(attempt, host))

    def settle(self, attempt: int, outcome: Result) -> Result:
        """Record how an attempt ended. The first watcher to do so decides for all."""
        if self.store.create(self._outcome_key(attempt), outcome.to_json()):
            return outcome
        return self.outcome(attempt) or outcome

    def outcome(self, attempt: int) -> Result | None:
        return self.read(Result, self._outcome_key(attempt))

    def value_key(self, attempt: int) -> str:
        """Only a script's job writes this, and only a script reads it."""
        return self._key(f"attempt-{attempt}/value.pickle")

    def all_keys(self) -> list[str]:
        """Return all that the job keeps but its outputs, with its records last."""
        records = self._key("attempts/")
        return sorted(self.store.list(self.prefix), key=lambda key: key.startswith(records))

    def mark_ready(self, attempt: int, host: int) -> None:
        self.store.write(self._key(f"attempt-{attempt}/ready/{host}"), b"")

    def count_ready(self, attempt: int) -> int:
        return len(self.store.list(self._key(f"attempt-{attempt}/ready")))

    def write_log(self, attempt: int, host: int, first_line: int, text: bytes) -> None:
        self.store.write(f"{self.log_prefix(attempt, host)}/{first_line:012}.log", text)

    def read_log(self, attempt: int, host: int, after: int) -> Iterator[tuple[int, list[str]]]:
        """Yield the stored lines past line ``after``, in runs, each with its first number."""
        keys = sorted(filter(_LOG_KEY.fullmatch, self.store.list(self.log_prefix(attempt, host))))
        firsts = [int(key.rpartition("/")[2].removesuffix(".log")) for key in keys]
        for index, (key, first) in enumerate(zip(keys, firsts, strict=True)):
            if index + 1 < len(keys) and firsts[index + 1] <= after + 1:
                continue
            lines = (self.store.read(key) or b"").decode(errors="replace").split("\n")[:-1]
            seen = max(0, after + 1 - first)
            if lines[seen:]:
                yield first + seen, lines[seen:]

    def log_prefix(self, attempt: int, host: int) -> str:
        return self._key(f"attempt-{attempt}/log-{host}")

    def cursor_key(self, attempt: int, reader: str) -> str:
        return self._key(f"attempt-{attempt}/cursor-{reader}.json")

    def activity(self, attempt: int) -> Activity:
        return self._read_or_blank(Activity, self.activity_key(attempt))

    def activity_key(self, attempt: int) -> str:
        return self._key(f"attempt-{attempt}/activity.json")

    def points_key(self, attempt: int, chunk: int) -> str:
        return self._key(f"attempt-{attempt}/metrics/{chunk:09}.json")

    def write_scheduling_status(self, attempt: int, scheduling_status: SchedulingStatus) -> None:
        self.store.write(self._scheduling_status_key(attempt), scheduling_status.to_json())

    def scheduling_status(self, attempt: int) -> SchedulingStatus:
        return self._read_or_blank(SchedulingStatus, self._scheduling_status_key(attempt))

    def write_final_summary(self, attempt: int, final_summary: FinalSummary) -> None:
        self.store.write(self._final_summary_key(attempt), final_summary.to_json())

    def final_summary(self, attempt: int) -> FinalSummary:
        return self._read_or_blank(FinalSummary, self._final_summary_key(attempt))

    def read(self, kind: type[DocumentT], key: str) -> DocumentT | None:
        data = self.store.read(key)
        return None if data is None else kind.from_json(data, f"{self.store.uri}/{key}")

    def _final_summary_key(self, attempt: int) -> str:
        return self._key(f"attempt-{attempt}/ending.json")

    def _record_key(self, attempt: int) -> str:
        return self._key(f"attempts/{attempt:06}.json")

    def _scheduling_status_key(self, attempt: int) -> str:
        return self._key(f"attempt-{attempt}/sighting.json")

    def _result_key(self, attempt: int, host: int) -> str:
        return self._key(f"attempt-{attempt}/result-{host}.json")

    def _outcome_key(self, attempt: int) -> str:
        return self._key(f"attempt-{attempt}/outcome.json")

    def _key(self, name: str) -> str:
        return f"{self.prefix}/{name}"

    def _read_record(self, key: str) -> JobRecord | None:
        record = self.read(JobRecord, key)
        # Jobs can write to the store, and a record must not lead a watcher to another's job.
        return record and dataclasses.replace(record, job_id=self.job_id)

    def _read_or_blank(self, kind: type[DocumentT], key: str) -> DocumentT:
        """These only describe a job, so a damaged one must not hide the others."""
        if data := self.store.read(key):
            with suppress(KineticError):
                return kind.from_json(data)
        return kind()


def read_cursor(store: Store, key: str, hosts: int, log: Callable[[str], None]) -> list[int]:
    """Return each host's last line. A cursor is only a bookmark, so a damaged one is ignored."""
    if (stored := store.read(key)) is None:
        return [0] * hosts
    with suppress(UnreadableDocument):
        if len(lines := Cursor.from_json(stored).lines) == hosts:
            return lines
    log(f"[{store.uri}/{key} is damaged, so the log is shown from its start]")
    return [0] * hosts
