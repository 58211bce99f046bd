"""The runner's side of ``kinetic.commit()``.

The runner makes the commits, so that the function's environment needs no storage client.
"""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.retry import (
    COMMIT_POLICY,
    AccessDenied,
    LogFn,
    Unavailable,
    retry,
)
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.outputs.commits import Commits
from airflow_provider_kinetic.runtime.runner.metrics_uploader import MetricsUploader

# Seconds between checks for new requests.
_POLL_INTERVAL = 0.05


class CommitRequestHandler:
    """A runner thread that makes a commit for each request file that ``commit()`` writes."""

    def __init__(
        self, commits: Commits, scratch: Scratch, log: LogFn, metrics_uploader: MetricsUploader
    ) -> None:
        self._commits = commits
        self._scratch = scratch
        self._log = log
        self._metrics_uploader = metrics_uploader
        self._commit_lock = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._serve, daemon=True).start()

    def stop(self) -> None:
        """Wait for any commit in progress, and allow no more.

        A commit's pruning could delete files that the final upload is copying.
        """
        self._commit_lock.acquire()

    def _serve(self) -> None:
        while True:
            with self._commit_lock:
                for request in self._scratch.commit_requests.glob("*.request"):
                    all_hosts = not request.name.startswith("solo-")
                    _answer(request, self._commit(all_hosts=all_hosts))
            time.sleep(_POLL_INTERVAL)

    def _commit(self, *, all_hosts: bool) -> str:
        """Make one commit. Return the message of the error for the function to raise, or ""."""
        commits, uploader = self._commits, self._metrics_uploader
        commits.begin(all_hosts=all_hosts)

        def commit() -> None:
            # Save the metrics, because a restart does not repeat the steps before this commit.
            metrics = uploader.save() if all_hosts else uploader.last_points()
            commits.commit(all_hosts=all_hosts, metrics=metrics)

        try:
            retry(commit, self._log, COMMIT_POLICY)
        except (Unavailable, AccessDenied) as error:
            self._log(f"Commit {commits.number} was skipped, and the one before stands. {error}")
            return ""
        except Exception as error:
            return str(error) or repr(error)
        with suppress(KineticError, OSError):  # The next commit prunes what this one could not.
            commits.prune()
        return ""


def _answer(request: Path, error_message: str) -> None:
    """Reply to a request by renaming its file to ``.done`` or ``.failed``.

    A rename works even on a full disk, where the error message cannot be written.
    """
    with suppress(OSError):
        request.write_text(error_message, errors="replace")
    try:
        request.rename(request.with_suffix(".failed" if error_message else ".done"))
    except OSError:
        request.unlink(missing_ok=True)
