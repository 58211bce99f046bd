"""A user process's requests to its runner, which alone talks to the store."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.commit_request import Action, CommitRequest
from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.contract.protocol import Failure
from airflow_provider_kinetic.runtime.contract.scratch import Scratch


def ask(scratch: Scratch, action: Action, *, wait: bool = True) -> None:
    """Make a request and wait for its answer. Raise ``KineticError`` if it has failed."""
    request = CommitRequest.make(scratch.commit_requests, Ranks.own().local_rank, action, wait=wait)
    if (problem := request.await_answer()) is not None:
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
