"""A host's working directory, through which the runner and the function's process talk."""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.protocol import SCRATCH_VARIABLE

_RESERVE_BYTES = 256 * 1024


@dataclass(frozen=True)
class Scratch:
    root: Path

    @classmethod
    def current(cls) -> Scratch | None:
        """Return that of the job in which this process runs, if it is in one."""
        root = os.environ.get(SCRATCH_VARIABLE)
        return cls(Path(root)) if root else None

    @classmethod
    def own(cls) -> Scratch:
        """Return the same, for code that runs in a job alone."""
        return cls(Path(os.environ[SCRATCH_VARIABLE]))

    def create(self) -> None:
        for directory in (self.outputs, self.work, self.commit_requests):
            directory.mkdir(parents=True, exist_ok=True)
        self.reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def is_disk_full(self) -> bool:
        with suppress(FileNotFoundError):
            return shutil.disk_usage(self.root).free < 2 * _RESERVE_BYTES
        return False

    def free_space(self) -> None:
        """Delete all that may be large, and keep the files that say how the job ended."""
        for folder in (self.outputs, self.work, self.inputs, self.source, self.packages):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self.reserve, self.source_zip, self.call):
            file.unlink(missing_ok=True)

    @property
    def reserve(self) -> Path:
        """Holds some room on the disk, which is given up to report how the function ended."""
        return self.root / "reserve"

    @property
    def outputs(self) -> Path:
        return self.root / "outputs"

    @property
    def source(self) -> Path:
        return self.root / "source"

    @property
    def source_zip(self) -> Path:
        return self.root / "source.zip"

    @property
    def packages(self) -> Path:
        return self.root / "packages"

    @property
    def storage_client(self) -> Path:
        return self.root / "client"

    @property
    def mount_root(self) -> Path:
        return self.root / "root"

    @property
    def inputs(self) -> Path:
        return self.root / "inputs"

    @property
    def work(self) -> Path:
        return self.root / "work"

    @property
    def call(self) -> Path:
        return self.root / "call.pickle"

    @property
    def instructions(self) -> Path:
        return self.root / "instructions.json"

    @property
    def success_marker(self) -> Path:
        """Stands for exit code 0 where nobody waits for the runner."""
        return self.root / "succeeded"

    @property
    def value(self) -> Path:
        return self.root / "value.pickle"

    @property
    def returned(self) -> Path:
        """Exists once the function has returned, though its process may wait for other hosts."""
        return self.root / "returned"

    @property
    def threads_joined(self) -> Path:
        """Exists once Python has waited for the threads and processes that the function left."""
        return self.root / "joined"

    @property
    def report(self) -> Path:
        return self.root / "report.json"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def commit_requests(self) -> Path:
        return self.root / "commits"

    @property
    def preempted(self) -> Path:
        """Exists once the runner has had SIGTERM."""
        return self.root / "preempted"

    @property
    def polls_preemption(self) -> Path:
        """Exists once the function has called ``preempted()``."""
        return self.root / "listening"

    @property
    def preemption_seen(self) -> Path:
        """Exists once ``preempted()`` has been true, so that a return is no success."""
        return self.root / "heeded"


@dataclass(frozen=True, kw_only=True)
class Instructions(Document):
    import_roots: list[str]
    input_paths: list[str]
    mounts: dict[str, str]
    data_sets: dict[str, str]
    output_uri: str
    keep_value: bool
    pickles_value: bool
    requirements_origin: str
    lifeline: int
