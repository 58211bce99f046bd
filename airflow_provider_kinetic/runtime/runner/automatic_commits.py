"""Commits for a command with ``resumable=True``, which saves its files and never says when.

Nothing shows that a checkpoint is whole, so a commit is made while the program is not saving.
"""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.runtime.contract.retry import LogFn
from airflow_provider_kinetic.runtime.outputs.listed_file import ListedFile, Stamp
from airflow_provider_kinetic.runtime.outputs.output_folder import OutputFolder
from airflow_provider_kinetic.runtime.process import descendants
from airflow_provider_kinetic.runtime.runner.commit_requests import CommitRequestHandler

# The fewest seconds between commits, and the most time that they may take, as a share of all.
INTERVAL = 60.0
_BUSY_SHARE = 0.2
# Seconds for which no file must have been saved, so that a checkpoint's files are all there.
QUIET_SECONDS = 5.0
# The most that logs may grow in that time. Once a commit is overdue, small files may change too.
_SMALL_BYTES = 2**20
# A file that changed this many seconds before its program was killed may be half-written.
_CUT_SHORT_SECONDS = 2.0


class AutomaticCommits:
    """Commits from time to time, and once more if the program does not succeed."""

    def __init__(self, folder: OutputFolder, committer: CommitRequestHandler, log: LogFn) -> None:
        self._folder = folder
        self._committer = committer
        self._log = log
        self._has_ended = threading.Event()
        self._open_at_sigterm: set[Path] = set()

    def start(self) -> None:
        threading.Thread(
            target=self._commit_periodically, args=[self._stamps()], daemon=True
        ).start()

    def stop(self) -> None:
        self._has_ended.set()

    def before_sigterm(self) -> None:
        """Note the files that are open in the processes which the signal will end at once."""
        self._open_at_sigterm = descendants.files_that_sigterm_cuts_short()

    def commit_last(self, killed_at: float | None) -> None:
        """Commit what the program has left, unless it was in the middle of a save.

        :param killed_at: When it was killed without notice, if it was.
        """
        files = self._folder.listing().files
        unfinished = {
            name: file
            for name, file in files.items()
            if file.path.resolve() in self._open_at_sigterm
            or (killed_at and file.stamp.changed_at / 1e9 > killed_at - _CUT_SHORT_SECONDS)
            if not self._is_log(name, file)
        }
        if unfinished and self._folder.last.present:
            self._log(f"The last commit stands, as the program was writing {min(unfinished)}")
        elif files.keys() - unfinished.keys():
            self._committer.commit_unasked(from_copies=False, unfinished=unfinished.keys())

    def _commit_periodically(self, committed: dict[str, Stamp]) -> None:
        due_at = time.monotonic() + INTERVAL
        while not self._has_ended.wait(max(0, due_at - time.monotonic())):
            with suppress(OSError):  # A file has gone as it was listed, so the program is saving.
                before = self._stamps()
                if self._has_ended.wait(QUIET_SECONDS):
                    return
                now, began_at = self._stamps(), time.monotonic()
                is_overdue = began_at > due_at + INTERVAL
                if now != committed:
                    if _is_saving(before, now, ignoring_small_files=is_overdue):
                        continue
                    small = _SMALL_BYTES if is_overdue else -1
                    if self._committer.commit_unasked(from_copies=True, optional_up_to=small):
                        committed = now
                due_at = began_at + max(INTERVAL, (time.monotonic() - began_at) / _BUSY_SHARE)

    def _stamps(self) -> dict[str, Stamp]:
        return {name: file.stamp for name, file in self._folder.listing().files.items()}

    def _is_log(self, name: str, file: ListedFile) -> bool:
        """Return whether a file has at most grown since the last commit."""
        entry = self._folder.last.present.get(name)
        if entry is None or not 0 < entry.size <= file.stamp.size:
            return False
        return ListedFile(file.path, file.stamp._replace(size=entry.size)).digest() == entry.digest


def _is_saving(
    before: dict[str, Stamp], now: dict[str, Stamp], *, ignoring_small_files: bool
) -> bool:
    """Return whether more has happened between two listings than that logs have grown."""
    written = 0
    for name, stamp in now.items() - before.items():
        if name in before and stamp.has_grown_from(before[name]):
            written += stamp.size - before[name].size
        elif ignoring_small_files:
            written += stamp.size
        else:
            return True
    return written > _SMALL_BYTES or (not ignoring_small_files and before.keys() != now.keys())
