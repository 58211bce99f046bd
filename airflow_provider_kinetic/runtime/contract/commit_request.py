"""The file by which a user process asks its runner, which alone has the store, for a commit."""

from __future__ import annotations

import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.contract.protocol import Failure
from airflow_provider_kinetic.runtime.contract.scratch import Scratch


class Action(StrEnum):
    """What the runner is asked to do."""

    # Commit once each of the host's processes has asked.
    ALL_HOSTS = "all"
    # Likewise, and the host's large files are its shards.
    SHARDED = "sharded"
    SOLO = "solo"
    # Download the last complete commit.
    FETCH = "fetch"


@dataclass(frozen=True)
class CommitRequest:
    """One request. All of it is in an empty file's name, as the disk may be full."""

    folder: Path
    made_at: float
    local_rank: int
    action: Action
    wait: bool
    id: str

    @classmethod
    def pending(cls, folder: Path) -> list[CommitRequest]:
        """Return the requests that have no answer yet, oldest first."""
        found = []
        for path in folder.glob("*.request"):
            at, local_rank, action, wait, name = path.stem.split("-")
            found.append(cls(folder, float(at), int(local_rank), Action(action), wait == "1", name))
        return sorted(found, key=lambda request: request.made_at)

    def answer(self, error_message: str = "") -> None:
        """Reply by renaming the file, which works even if there is no room for the message."""
        path = self.path("request")
        with suppress(OSError):
            path.write_text(error_message, errors="replace")
        try:
            path.rename(self.path("failed" if error_message else "done"))
        except OSError:
            path.unlink(missing_ok=True)

    def path(self, state: str) -> Path:
        fields = (self.made_at, self.local_rank, self.action, int(self.wait), self.id)
        return self.folder / f"{'-'.join(map(str, fields))}.{state}"


def ask(scratch: Scratch, action: Action, *, wait: bool = True) -> None:
    """Make a request and wait for its answer. Raise ``KineticError`` if it has failed."""
    folder, local_rank = scratch.commit_requests, Ranks.own().local_rank
    request = CommitRequest(folder, time.time(), local_rank, action, wait, uuid.uuid4().hex)
    pending, done, failed = map(request.path, ("request", "done", "failed"))
    pending.touch()
    while pending.exists():
        time.sleep(0.01)
    if done.exists():
        done.unlink()
        return
    problem = failed.read_text() if failed.exists() else ""
    failed.unlink(missing_ok=True)
    raise KineticError(problem or Failure.disk_full(scratch.root).message)


@contextmanager
def last_commit() -> Iterator[Path]:
    """Yield a temporary folder with the files of all hosts in the last complete commit."""
    scratch = Scratch.own()
    try:
        ask(scratch, Action.FETCH)
        yield scratch.fetched
    finally:
        shutil.rmtree(scratch.fetched, ignore_errors=True)
