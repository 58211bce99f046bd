"""Downloading a job's inputs while its packages are installed.

That is done in a process of its own, because the installer may replace the storage client's files
under whoever has imported them. If it fails, the runner downloads the rest and reports any error.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from airflow_provider_kinetic.runtime.contract.protocol import Input
from airflow_provider_kinetic.runtime.contract.retry import RetryPolicy, retry
from airflow_provider_kinetic.runtime.process.supervisor import Supervisor
from airflow_provider_kinetic.runtime.runner.input_download import InputDownloader
from airflow_provider_kinetic.runtime.stores import Stores

_POLL_SECONDS = 0.1
# A longer outage is left to the runner.
_POLICY = RetryPolicy(60)


class Prefetch:
    """The process that downloads the inputs."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._process: subprocess.Popen[str] | None = None

    def start(self, inputs: list[Input], folder: Path, client_folders: list[Path]) -> None:
        """Start to download. ``client_folders`` have the clients that the image lacks."""
        order = {"inputs": list(map(asdict, inputs)), "folder": str(folder)}
        path = [*map(str, client_folders), os.environ.get("PYTHONPATH", "")]
        # It stays in the runner's process group, which the supervisor leaves alone.
        self._process = process = subprocess.Popen(
            [sys.executable, sys.path[0], "prefetch"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path))},
            encoding="utf-8",
        )
        assert process.stdin is not None
        with suppress(BrokenPipeError):
            print(json.dumps(order), file=process.stdin, flush=True)
        threading.Thread(target=self._relay, args=[process], daemon=True).start()

    def wait(self) -> None:
        """Wait until the downloads have ended, or the job is stopped."""
        while self._process and not self._supervisor.is_stopped:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_POLL_SECONDS)
                return

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def _relay(self, process: subprocess.Popen[str]) -> None:
        for line in process.stdout or ():
            self._supervisor.log.info(json.loads(line))


def main() -> None:
    """Download the inputs that stdin names. Stdin stays open for as long as the runner lives."""
    order = json.loads(sys.stdin.readline())

    def log(text: str) -> None:
        print(json.dumps(text), flush=True)

    def exit_with_runner() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=exit_with_runner, daemon=True).start()
    downloader = InputDownloader(Path(order["folder"]), Stores(), log)
    retry(lambda: downloader.place([Input(**each) for each in order["inputs"]]), log, _POLICY)
