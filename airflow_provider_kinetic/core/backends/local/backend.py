"""The local backend, which runs jobs as detached processes on this machine."""

from __future__ import annotations

import asyncio
import dataclasses
import fcntl
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from airflow_provider_kinetic.core.aio import in_thread
from airflow_provider_kinetic.core.backends.base import Capabilities, Phase, Status, Submission
from airflow_provider_kinetic.core.backends.credentials import Credentials
from airflow_provider_kinetic.core.backends.local import compilation_cache, emulation
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.config.env_vars import matches_any
from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.core.packaging.archive import compiled_bootstrap_zip
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, JobRecord, Packages
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.install.environments import cache_root
from airflow_provider_kinetic.runtime.process import descendants
from airflow_provider_kinetic.runtime.stores import is_bucket_uri

# Seconds between checks of a runner's lock and output.
POLL_INTERVAL = 0.1
# Seconds from SIGTERM to SIGKILL when a job is cancelled.
STOP_GRACE = 3.0
# The same, for the remaining hosts after one host has failed.
GROUP_STOP_GRACE = 30.0
# Bytes of a process's environment that are reserved for inherited and runner variables.
_ENVIRONMENT_MARGIN = 64 * 1024

# A job inherits only these machine settings. As on a cluster, it gets no other worker variables.
_INHERITED_VARIABLES = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_*", "TZ", "TMPDIR", "XDG_*"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CUDA_*", "NVIDIA_*", "JAX_PLATFORMS"),
    *("OMP_*", "MKL_*", "OPENBLAS_*", "UV_*", "PIP_*", "*_PROXY", "*_proxy", "NO_GCE_CHECK"),
    *("SSL_CERT_*", "*_CA_BUNDLE", "GIT_SSL_CAINFO", "STORAGE_EMULATOR_HOST"),
    *("HF_HOME", "HF_HUB_*", "HF_ENDPOINT", "KERAS_HOME", "KAGGLEHUB_CACHE", "TORCH_HOME"),
)


@dataclass(frozen=True)
class _Host:
    """The folder and runner process of one host of a local job.

    The runner holds a lock on its pid file for as long as it lives. Unlike a check of the process
    id, the lock is not fooled when an id is reused.
    """

    folder: Path

    @property
    def output(self) -> Path:
        return self.folder / "output.log"

    @property
    def lock(self) -> Path:
        return self.folder / "pid"

    @property
    def scratch(self) -> Scratch:
        return Scratch(self.folder / "scratch")

    @property
    def succeeded(self) -> bool:
        return self.scratch.success_marker.exists()

    def is_alive(self) -> bool:
        try:
            with self.lock.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def send_signal(self, number: signal.Signals) -> None:
        """Send a signal to the runner, if it is alive and on this machine."""
        with suppress(FileNotFoundError, ProcessLookupError, ValueError):
            pid, machine = self.lock.read_text().split()
            if machine == socket.gethostname() and self.is_alive():
                if number == signal.SIGKILL:  # A killed runner cannot stop its own children.
                    descendants.kill_all(lambda: descendants.descendants(int(pid)))
                os.kill(int(pid), number)

    def kill_orphans(self) -> None:
        """Kill any processes left behind by a runner that was killed."""
        if not self.succeeded:
            marker = protocol.SCRATCH_VARIABLE, str(self.scratch.root)
            descendants.kill_all(lambda: descendants.find_by_env(*marker))

    def output_tail(self) -> str:
        """Return the last 2,000 bytes of the runner's output."""
        with suppress(OSError), self.output.open("rb") as file:
            file.seek(max(0, self.output.stat().st_size - 2000))
            return file.read().decode(errors="replace")
        return ""


@dataclass(frozen=True)
class LocalBackend:
    """Runs each host of a job as a detached process, with virtual devices for an accelerator."""

    capabilities: ClassVar = Capabilities(
        shares_worker_files=True, runs_images=False, has_nodes=False, visible_to_triggerer=False
    )

    # The folder that has one subfolder for each running attempt.
    home: Path

    @classmethod
    def connect(cls, site: Site, credentials: Credentials) -> LocalBackend:
        root = cache_root() if is_bucket_uri(site.store) else Path(site.store)
        return cls(root / "processes")

    @staticmethod
    def hardware_for(requested: Accelerator) -> Accelerator:
        if emulation.uses_gpu(requested):  # It needs one GPU, and takes all that there are.
            return dataclasses.replace(requested, chips_per_host=1)
        return Accelerator("cpu", "cpu", requested.hosts)

    def describe(self, submission: Submission) -> tuple[str, list[str]]:
        return "this machine", emulation.describe(submission.options.hardware)

    async def submit(self, submission: Submission) -> None:
        try:
            await in_thread(self._start, submission)
        except OSError as error:
            raise KineticError(
                f"The job cannot be started in {self.home} ({error.strerror}); check that the "
                "directory is writable and its disk has room."
            ) from None

    async def watch(self, record: JobRecord) -> AsyncGenerator[Status]:
        hosts = self._hosts(record)
        if not self._has_ended(hosts):
            yield Status(Phase.RUNNING)
        while not self._has_ended(hosts):  # noqa: ASYNC110 - files send no events
            await asyncio.sleep(POLL_INTERVAL)
        failed = next((h for h in hosts if not h.is_alive() and not h.succeeded), hosts[0])
        # Stop the other hosts, as Kubernetes would. One that is failing can still save its error.
        await _stop(hosts, GROUP_STOP_GRACE)
        message = (
            "The job's process ended without a result; it was killed, or the machine restarted."
        )
        failure = Failure(Cause.LOST, message, failed.output_tail())
        if failed.scratch.is_disk_full():
            failure = Failure.disk_full(self.home)
            for host in hosts:  # The store may be on the same disk, and needs room for the outcome.
                await in_thread(host.scratch.free_space)
        yield Status(Phase.ENDED, failure=failure, has_log=True)

    async def logs(self, record: JobRecord, host: int) -> AsyncGenerator[bytes]:
        process = self._hosts(record)[host]
        with suppress(FileNotFoundError), process.output.open("rb") as file:
            partial_line = b""
            while True:
                alive = process.is_alive()
                if data := file.read(1 << 16):
                    lines, newline, partial_line = (partial_line + data).rpartition(b"\n")
                    yield lines + newline
                elif alive:
                    await asyncio.sleep(POLL_INTERVAL)
                else:
                    return

    async def unsuspend(self, record: JobRecord) -> None:
        """Do nothing: a local job never waits for an image."""

    async def restart(self, record: JobRecord) -> None:
        """Do nothing: a local job is never preempted."""

    async def cancel(self, record: JobRecord) -> None:
        await _remove(self._folder(record))

    async def cancel_all(self, job_id: str) -> None:
        for folder in self.home.glob(f"*.{job_id}.*"):
            await _remove(folder)

    async def has_attempt(self, record: JobRecord) -> bool:
        return self._folder(record).exists()

    async def fingerprint(self) -> str:
        return digest(socket.gethostname(), str(self.home.resolve()))[:16]

    async def output_uri(self, job_id: str) -> str | None:
        for file in self.home.glob(f"*.{job_id}.*/output_uri"):
            with suppress(FileNotFoundError):
                return os.fsdecode(file.read_bytes()) or None
        return None

    async def check(self) -> dict[str, str]:
        return {}

    async def find(self, slot: str | None) -> set[str]:
        return {folder.name.split(".")[1] for folder in self.home.glob(f"{slot or '*'}.job-*")}

    def _folder(self, record: JobRecord) -> Path:
        return self.home / f"{record.slot}.{record.job_id}.{record.attempt}"

    def _hosts(self, record: JobRecord) -> list[_Host]:
        return [_Host(self._folder(record) / f"host-{index}") for index in range(record.hosts)]

    @staticmethod
    def _has_ended(hosts: list[_Host]) -> bool:
        """Return whether every host has exited, or any host has failed."""
        dead = [host for host in hosts if not host.is_alive()]
        return len(dead) == len(hosts) or not all(host.succeeded for host in dead)

    def _start(self, submission: Submission) -> None:
        """Start a runner for each host, unless the attempt already exists."""
        record = submission.record
        _check_can_run_locally(submission)
        folder = self._folder(record)
        try:
            folder.mkdir(mode=0o700, parents=True)
        except FileExistsError:
            return
        (folder / "bootstrap.zip").write_bytes(compiled_bootstrap_zip())
        (folder / "output_uri").write_bytes(os.fsencode(record.output_uri))
        env = {k: v for k, v in os.environ.items() if matches_any(k, _INHERITED_VARIABLES)}
        if submission.launch.packages is Packages.PRESENT and "PYTHONPATH" in os.environ:
            env["PYTHONPATH"] = os.environ["PYTHONPATH"]
        if submission.is_group:
            env |= emulation.group_variables(record.hosts)
        else:  # A group gets no cache: hosts with different cache hits could run different code.
            env |= compilation_cache.variables()
        job_env = submission.launch.runner_env | submission.launch.function_env
        function_env = emulation.with_devices(submission.options.hardware, job_env)
        launch = dataclasses.replace(submission.launch, function_env=function_env)
        for index, host in enumerate(self._hosts(record)):
            host_env = {
                protocol.ATTEMPT_VARIABLE: str(record.attempt),
                protocol.HOST_INDEX_VARIABLE: str(index),
                protocol.SCRATCH_VARIABLE: str(host.scratch.root),
            }
            _spawn(host, folder / "bootstrap.zip", env | host_env, launch.to_json())


async def _remove(folder: Path) -> None:
    paths = await in_thread(lambda: list(folder.glob("host-*")))
    await _stop(list(map(_Host, paths)), STOP_GRACE)
    await in_thread(shutil.rmtree, folder, ignore_errors=True)


async def _stop(hosts: list[_Host], grace: float) -> None:
    """Send SIGTERM and then SIGKILL, waiting up to ``grace`` seconds after each."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        for host in hosts:
            await in_thread(host.send_signal, number)
        deadline = time.monotonic() + grace
        while any(h.is_alive() for h in hosts) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(POLL_INTERVAL / 5)
    for host in hosts:
        await in_thread(host.kill_orphans)


def _spawn(host: _Host, bootstrap: Path, env: dict[str, str], launch: bytes) -> None:
    """Start a detached runner, which inherits the lock on the host's pid file."""
    host.folder.mkdir()
    with host.lock.open("w") as lock, host.output.open("wb") as output:
        fcntl.flock(lock, fcntl.LOCK_EX)
        runner = subprocess.Popen(
            [sys.executable, bootstrap, "/dev/stdin"],
            env=env,
            cwd=host.folder,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        lock.write(f"{runner.pid} {socket.gethostname()}")
    assert runner.stdin is not None
    # The launch document has secrets, so it goes through a pipe and never touches the disk.
    with suppress(BrokenPipeError), runner.stdin:
        runner.stdin.write(launch)
    threading.Thread(target=runner.wait, daemon=True).start()


def _check_can_run_locally(submission: Submission) -> None:
    if submission.variables.from_cluster:
        name = next(iter(submission.variables.from_cluster))
        raise ConfigurationError(
            f"env_vars[{name!r}] refers to a Kubernetes Secret and this job runs on the local "
            "machine; use SecretRef.variable or SecretRef.connection."
        )
    variables = submission.launch.runner_env | submission.launch.function_env
    size = sum(len(f"{k}={v} ".encode(errors="replace")) for k, v in variables.items())
    if size > (limit := os.sysconf("SC_ARG_MAX") - _ENVIRONMENT_MARGIN):
        raise ConfigurationError(
            f"The job's variables take {size >> 10} KiB together, and a process on this machine "
            f"can have {limit >> 10}; pass large values as arguments or as Data."
        )
    emulation.refuse_too_large(submission.options.hardware)
