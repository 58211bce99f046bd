"""Serving the function's calls of ``commit()``, so that its environment needs no storage client."""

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

_POLL_INTERVAL = 0.05


class CommitRequestHandler:
    """A thread of the runner that answers the requests which ``commit()`` leaves as files."""

    def __init__(
        self, commits: Commits, scratch: Scratch, log: LogFn, metrics_uploader: MetricsUploader
    ) -> None:
        self._commits = commits
        self._scratch = scratch
        self._log = log
        self._metrics_uploader = metrics_uploader
        self._busy = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._serve, daemon=True).start()

    def stop(self) -> None:
        """Wait for a commit that is under way, whose pruning could take what the upload copies."""
        self._busy.acquire()

    def _serve(self) -> None:
        while True:
            with self._busy:
                for request in self._scratch.commit_requests.glob("*.request"):
                    problem = self._commit(all_hosts=not request.name.startswith("solo-"))
                    _answer(request, problem)
            time.sleep(_POLL_INTERVAL)

    def _commit(self, *, all_hosts: bool) -> str:
        """Make one commit, and return the error for the function to raise, if any."""
        commits = self._commits
        commits.begin(all_hosts=all_hosts)

        def commit() -> None:
            # A restart logs nothing again from before this commit.
            metrics = (
                self._metrics_uploader.save() if all_hosts else self._metrics_uploader.last_points()
            )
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


def _answer(request: Path, problem: str) -> None:
    """Answer in a way that works on a full disk: the request's new name says how it went."""
    with suppress(OSError):
        request.write_text(problem, errors="replace")
    try:
        request.rename(request.with_suffix(".failed" if problem else ".done"))
    except OSError:
        request.unlink(missing_ok=True)
