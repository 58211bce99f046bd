"""The file by which ``commit()`` asks the runner for a commit, and gets its answer."""

from __future__ import annotations

import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class Action(StrEnum):
    """What the runner is asked to do."""

    # Commit once each of the host's processes has asked.
    ALL_HOSTS = "all"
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
    def make(cls, folder: Path, local_rank: int, action: Action, *, wait: bool) -> CommitRequest:
        request = cls(folder, time.time(), local_rank, action, wait, uuid.uuid4().hex)
        request._path("request").touch()
        return request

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
        path = self._path("request")
        with suppress(OSError):
            path.write_text(error_message, errors="replace")
        try:
            path.rename(self._path("failed" if error_message else "done"))
        except OSError:
            path.unlink(missing_ok=True)

    def await_answer(self) -> str | None:
        """Return None if the commit was made, or else the error's message, which may be empty."""
        path, done, failed = map(self._path, ("request", "done", "failed"))
        while path.exists():
            time.sleep(0.01)
        if done.exists():
            done.unlink()
            return None
        problem = failed.read_text() if failed.exists() else ""
        failed.unlink(missing_ok=True)
        return problem

    def _path(self, state: str) -> Path:
        fields = (self.made_at, self.local_rank, self.action, int(self.wait), self.id)
        return self.folder / f"{'-'.join(map(str, fields))}.{state}"
