"""Downloading a job's inputs, or its last commit, while the runner does the rest of the set-up."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from airflow_provider_kinetic.runtime.contract.protocol import Input, Launch
from airflow_provider_kinetic.runtime.contract.retry import RetryPolicy, retry
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.outputs.commits import Commits
from airflow_provider_kinetic.runtime.outputs.output_folder import OutputFolder
from airflow_provider_kinetic.runtime.process.supervisor import Supervisor
from airflow_provider_kinetic.runtime.runner import storage_clients
from airflow_provider_kinetic.runtime.runner.job_inputs import JobInputs
from airflow_provider_kinetic.runtime.stores import Stores

_POLL_SECONDS = 0.1
# A longer outage is left to the runner.
_PREFETCH_POLICY = RetryPolicy(60)


class Prefetch:
    """A process that downloads ahead. If it fails, the runner does the rest and reports any error.

    It is a process, because the installer may replace the storage client's files under whoever has
    imported them.
    """

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._process: subprocess.Popen[str] | None = None

    def start_inputs(self, files: JobFiles, launch: Launch, client_folders: list[Path]) -> None:
        """Start to download. ``client_folders`` have the clients that the image lacks."""
        order = {"inputs": list(map(asdict, launch.inputs)), "pins_from": launch.pins_from}
        self._start(files, order, client_folders)

    def start_commit(
        self, files: JobFiles, folder: OutputFolder, client_folders: list[Path]
    ) -> None:
        """Start to download what ``Commits.restore`` will need, unless that is under way."""
        place = {"attempt": folder.attempt, "host": folder.host, "hosts": folder.hosts}
        if self._process is None:
            self._start(files, {"place": place}, client_folders)

    def wait(self) -> None:
        """Wait until the downloads have ended, or the job is stopped, and end the process."""
        while self._process and not self._supervisor.is_stopped:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_POLL_SECONDS)
                break
        self.stop()

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _start(self, files: JobFiles, order: dict[str, Any], client_folders: list[Path]) -> None:
        order = order | {"store": files.store.uri, "job_id": files.job_id}
        # It stays in the runner's process group, which the supervisor leaves alone.
        self._process = process = subprocess.Popen(
            [sys.executable, sys.path[0], "prefetch"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=storage_clients.env_with(client_folders),
            encoding="utf-8",
        )
        assert process.stdin is not None
        with suppress(BrokenPipeError):
            print(json.dumps(order), file=process.stdin, flush=True)
        threading.Thread(target=self._relay, args=[process], daemon=True).start()

    def _relay(self, process: subprocess.Popen[str]) -> None:
        for line in process.stdout or ():
            self._supervisor.log.info(json.loads(line))


def main() -> None:
    """Download what stdin names. Stdin stays open for as long as the runner lives."""
    order, scratch = json.loads(sys.stdin.readline()), Scratch.own()

    def log(text: str) -> None:
        print(json.dumps(text), flush=True)

    def exit_with_runner() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=exit_with_runner, daemon=True).start()
    stores = Stores()
    files = JobFiles(stores.open(order["store"]), order["job_id"])
    if "inputs" in order:
        inputs = [Input(**each) for each in order["inputs"]]
        own = JobInputs(inputs, scratch.inputs, files, stores, log, pins_from=order["pins_from"])
        retry(own.prefetch, log, _PREFETCH_POLICY)
    else:
        commits = Commits(files, OutputFolder(scratch.outputs, **order["place"]), log)
        retry(lambda: commits.prefetch(scratch.prefetched), log, _PREFETCH_POLICY)
