"""The local backend, which runs jobs as detached processes on this machine."""

from __future__ import annotations

import asyncio
import dataclasses
import fcntl
import json
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from airflow_provider_kinetic.core.aio import in_reserved_thread, in_thread
from airflow_provider_kinetic.core.archive import compiled_bootstrap_zip
from airflow_provider_kinetic.core.backends.base import (
    Capabilities,
    Credentials,
    Owner,
    Phase,
    Status,
    Submission,
)
from airflow_provider_kinetic.core.backends.local import emulation, keeper
from airflow_provider_kinetic.core.backends.local.host import Host, stop
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.connection import ConnectionConfig, Site
from airflow_provider_kinetic.core.config.env_vars import matches_any
from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.pins import ImagePin
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, JobRecord, Packages
from airflow_provider_kinetic.runtime.contract.scratch import local_scratch_name
from airflow_provider_kinetic.runtime.install.environments import cache_root
from airflow_provider_kinetic.runtime.stores import is_bucket_uri

# Seconds between checks of a runner's lock and output.
POLL_INTERVAL = 0.1
# Bytes of a process's environment that are reserved for inherited and runner variables.
_ENVIRONMENT_MARGIN = 64 * 1024

# A job inherits only these machine settings. As on a cluster, it gets no other worker variables.
_INHERITED_VARIABLES = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_*", "TZ", "TMPDIR", "XDG_*"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CUDA_*", "NVIDIA_*", "JAX_PLATFORMS"),
    *("NCCL_*", "OMPI_MCA_*", "PMIX_MCA_*", "UCX_*"),
    *("OMP_*", "MKL_*", "OPENBLAS_*", "UV_*", "PIP_*", "*_PROXY", "*_proxy", "NO_GCE_CHECK"),
    *("SSL_CERT_*", "*_CA_BUNDLE", "GIT_SSL_CAINFO", "STORAGE_EMULATOR_HOST"),
    "AWS_EC2_METADATA_DISABLED",
    *("HF_HOME", "HF_HUB_*", "HF_ENDPOINT", "KERAS_HOME", "KAGGLEHUB_CACHE", "TORCH_HOME"),
)
_COMPILED_KEPT_SECONDS = 30 * 24 * 3600


class _Kept(NamedTuple):
    """All that it takes to start an attempt's runners, besides the files in its folder."""

    python: str
    env: dict[str, str]
    launch: str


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

    @staticmethod
    def check_options(options: JobOptions, conn: ConnectionConfig) -> None:
        """Do nothing: any hardware is emulated, and the options for a cluster have no effect."""

    def describe(self, submission: Submission) -> tuple[str, list[str]]:
        return "this machine", emulation.describe(submission.options.hardware)

    async def submit(self, submission: Submission) -> None:
        with self._start_errors():
            await in_thread(self._start, submission)

    async def watch(self, record: JobRecord) -> AsyncGenerator[Status]:
        hosts = self._hosts(record)
        # Independent workers go on without each other.
        last_left = None
        while record.shards and (left := sum(host.is_alive() for host in hosts)):
            if left != last_left:
                yield Status(Phase.RUNNING, workers_left=(last_left := left))
            await asyncio.sleep(POLL_INTERVAL)
        if not self._is_ending(hosts):
            yield Status(Phase.RUNNING)
        while not self._is_ending(hosts):  # noqa: ASYNC110 - files send no events
            await asyncio.sleep(POLL_INTERVAL)
        failed = [host for host in hosts if not host.is_alive() and not host.succeeded]
        crashed = [host for host in failed if not host.has_had_sigterm]
        was_told_to_stop = any(host.has_had_sigterm for host in hosts)
        if was_told_to_stop and any(host.is_alive() for host in hosts):
            yield Status(Phase.RUNNING)  # Only to look at a job must not end it.
        # Stop the other hosts, as Kubernetes would. One that is failing can still save its error.
        await stop(hosts, protocol.NOTICE if was_told_to_stop else protocol.FAILURE_NOTICE)
        is_last_attempt = record.preemptions >= record.max_preemptions  # It has no keeper.
        can_restart = was_told_to_stop and (is_last_attempt or self._keeper(record).is_alive())
        message = (
            "The job's process ended without a result; it was killed, or the machine restarted."
        )
        first = [*crashed, *failed, *hosts][0]
        failure = Failure(Cause.LOST, message, first.output_tail())
        if first.scratch.is_disk_full():
            failure = Failure.disk_full(self.home)
            for host in hosts:  # The store may be on the same disk, and needs room for the outcome.
                await in_thread(host.scratch.free_space)
        elif can_restart and (record.shards or not crashed):
            failure = protocol.TOLD_TO_STOP
        yield Status(Phase.ENDED, failure=failure, can_restart=can_restart, has_log=True)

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

    async def pin_image(self, record: JobRecord, image: ImagePin) -> None:
        """Do nothing: a local job has no image."""

    async def restart(self, record: JobRecord) -> None:
        previous = self._folder(record, attempts_back=1)
        if previous.exists():
            with self._start_errors():
                await in_thread(self._start_again, record, previous)
            await _remove(previous)

    async def preempt(self, record: JobRecord) -> bool:
        hosts = self._hosts(record)
        host = next((each for each in hosts if each.is_alive()), hosts[0])  # Workers leave early.
        await in_thread(host.send_signal, signal.SIGTERM)
        return host.is_alive() or host.has_had_sigterm

    async def exec_command(
        self, record: JobRecord, host: int, words: Sequence[str], is_terminal: bool
    ) -> list[str]:
        scratch = f"{protocol.SCRATCH_VARIABLE}={self._hosts(record)[host].scratch.root}"
        bootstrap = str(self._folder(record) / "bootstrap.zip")
        return ["env", scratch, sys.executable, bootstrap, "exec", *words]

    async def forward_command(self, record: JobRecord, port: int, to: int) -> list[str] | None:
        return None

    async def cancel(self, record: JobRecord) -> None:
        # The previous attempt goes first, or a watcher could start this one again from it.
        if record.preemptions:
            await _remove(self._folder(record, attempts_back=1))
        await _remove(self._folder(record))

    async def cancel_all(self, job_id: str) -> None:
        for folder in self.home.glob(f"*.{job_id}.*"):
            await _remove(folder)

    async def has_attempt(self, record: JobRecord) -> bool:
        may_restart = record.preemptions > 0 and self._folder(record, attempts_back=1).exists()
        return may_restart or self._folder(record).exists()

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

    async def owners(self, job_id: str | None) -> dict[str, Owner]:
        owners = {}
        for folder in self.home.glob(f"*.{job_id or 'job-*'}.*"):
            slot, found_id, _attempt = folder.name.split(".", 2)
            fields = {}
            with suppress(FileNotFoundError, ValueError):
                fields = json.loads((folder / "owner.json").read_bytes())
            owners[found_id] = Owner(slot, fields)
        return owners

    def _folder(self, record: JobRecord, attempts_back: int = 0) -> Path:
        return self.home / f"{record.slot}.{record.job_id}.{record.attempt - attempts_back}"

    def _hosts(self, record: JobRecord) -> list[Host]:
        return [Host(self._folder(record) / f"host-{index}") for index in range(record.hosts)]

    def _keeper(self, record: JobRecord) -> Host:
        return Host(self._folder(record) / "keeper")

    @staticmethod
    def _is_ending(hosts: list[Host]) -> bool:
        """Return whether every host has exited, or any has failed or been told to stop."""
        dead = [host for host in hosts if not host.is_alive()]
        if len(dead) == len(hosts) or not all(host.succeeded for host in dead):
            return True
        return any(host.has_had_sigterm for host in hosts)

    @contextmanager
    def _start_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise KineticError(
                f"The job cannot be started in {self.home} ({error.strerror}); check that the "
                "directory is writable and its disk has room."
            ) from None

    def _start(self, submission: Submission) -> None:
        """Start a runner for each host, unless the attempt already exists."""
        _check_can_run_locally(submission)
        folder = self._folder(submission.record)
        try:
            folder.mkdir(mode=0o700, parents=True)
        except FileExistsError:
            return
        (folder / "bootstrap.zip").write_bytes(compiled_bootstrap_zip())
        (folder / "output_uri").write_bytes(os.fsencode(submission.record.output_uri))
        (folder / "owner.json").write_text(json.dumps(submission.record.owner))
        env = {k: v for k, v in os.environ.items() if matches_any(k, _INHERITED_VARIABLES)}
        if submission.launch.packages is Packages.PRESENT and "PYTHONPATH" in os.environ:
            env["PYTHONPATH"] = os.environ["PYTHONPATH"]
        if submission.is_group:
            env[protocol.GROUP_VARIABLE] = ""  # Each attempt gets its own.
        else:  # A group gets no cache: hosts with different cache hits could run different code.
            env |= _compilation_cache_variables()
        job_env = submission.launch.runner_env | submission.launch.function_env
        function_env = emulation.with_devices(submission.options.hardware, job_env)
        launch = dataclasses.replace(submission.launch, function_env=function_env)
        self._spawn(submission.record, _Kept(sys.executable, env, launch.to_json().decode()))

    def _start_again(self, record: JobRecord, previous: Path) -> None:
        """Start a copy of a preempted attempt, unless another watcher has."""
        folder = self._folder(record)
        with suppress(FileNotFoundError), (previous / "output_uri").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if folder.exists():
                return
            if kept := _receive(previous / keeper.PIPE, Host(previous / "keeper")):
                folder.mkdir(mode=0o700)
                for name in ("bootstrap.zip", "output_uri"):
                    shutil.copy(previous / name, folder)
                with suppress(FileNotFoundError):  # An older release wrote none.
                    shutil.copy(previous / "owner.json", folder)
                self._spawn(record, _Kept(*json.loads(kept)))

    def _spawn(self, record: JobRecord, kept: _Kept) -> None:
        folder, env = self._folder(record), kept.env
        if protocol.GROUP_VARIABLE in env:
            env = env | emulation.group_variables(record.hosts)
        for earlier in self.home.glob(f"*.{record.job_id}.*/host-*"):
            Host(earlier).release_scratch()
        # The runners hold this pipe open, so that the keeper sees when all have exited.
        keepers_end, runners_end = os.pipe()
        try:
            for index, host in enumerate(self._hosts(record)):
                host.take_scratch(self.home / local_scratch_name(record.job_id, index))
                host_env = {
                    protocol.ATTEMPT_VARIABLE: str(record.attempt),
                    protocol.HOST_INDEX_VARIABLE: str(index),
                    protocol.SCRATCH_VARIABLE: str(host.scratch.root),
                }
                args: list[str | Path] = [kept.python, folder / "bootstrap.zip", "/dev/stdin"]
                host.spawn(args, env | host_env, kept.launch.encode(), runners_end)
            if record.preemptions < record.max_preemptions:
                os.mkfifo(folder / keeper.PIPE, 0o600)
                args = [kept.python, "-I", "-S", keeper.__file__, folder, str(keepers_end)]
                self._keeper(record).spawn(args, env, json.dumps(kept).encode(), keepers_end)
        finally:
            os.close(keepers_end)
            os.close(runners_end)


async def _remove(folder: Path) -> None:
    paths = await in_reserved_thread(lambda: [*folder.glob("keeper"), *folder.glob("host-*")])
    hosts = list(map(Host, paths))
    await stop(hosts, protocol.STOP_NOTICE)
    for host in hosts:
        await in_reserved_thread(host.release_scratch)
    await in_reserved_thread(shutil.rmtree, folder, ignore_errors=True)


def _receive(pipe: Path, keeper_process: Host) -> bytes:
    """Return all that a keeper writes before it exits, which is nothing if it has died."""
    data = b""
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        while True:
            was_alive = keeper_process.is_alive()
            if chunk := file.read():
                data += chunk
            elif was_alive:
                time.sleep(POLL_INTERVAL / 5)
            else:
                return data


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


def _compilation_cache_variables() -> dict[str, str]:
    """Prune this machine's cache of JAX's compiled programs; return the variables that enable it.

    Cluster jobs have no such cache. An entry is machine code that runs unchecked, so a shared
    bucket would let one job run code in another, or give it code built for a different CPU.
    """
    folder = cache_root() / "jax" / socket.gethostname()  # Machines may share a home directory.
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return {}
    for entry in folder.iterdir():
        with suppress(OSError):
            if entry.stat().st_mtime < time.time() - _COMPILED_KEPT_SECONDS:
                entry.unlink()
    return {"JAX_COMPILATION_CACHE_DIR": str(folder)}
