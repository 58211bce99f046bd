"""A host's scratch directory, whose files connect the runner and the user process."""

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
    """The paths inside one host's scratch directory."""

    root: Path

    @classmethod
    def current(cls) -> Scratch | None:
        """Return the scratch directory of the job that this process is in, or None outside one."""
        root = os.environ.get(SCRATCH_VARIABLE)
        return cls(Path(root)) if root else None

    @classmethod
    def own(cls) -> Scratch:
        """Like ``current()``, for code that only runs inside a job. Raises ``KeyError`` outside."""
        return cls(Path(os.environ[SCRATCH_VARIABLE]))

    def create(self) -> None:
        """Create the folders that the function needs, and the reserve file."""
        for directory in (self.outputs, self.work, self.commit_requests):
            directory.mkdir(parents=True, exist_ok=True)
        self.reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def is_disk_full(self) -> bool:
        with suppress(FileNotFoundError):
            return shutil.disk_usage(self.root).free < 2 * _RESERVE_BYTES
        return False

    def free_space(self) -> None:
        """Delete everything that may be large, but keep the files that record how the job ended."""
        for folder in (self.outputs, self.work, self.inputs, self.source, self.packages):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self.reserve, self.source_zip, self.call):
            file.unlink(missing_ok=True)

    @property
    def reserve(self) -> Path:
        """A filler file, deleted at the end so that even a full disk has room for the report."""
        return self.root / "reserve"

    @property
    def outputs(self) -> Path:
        """The folder that ``output_dir()`` returns."""
        return self.root / "outputs"

    @property
    def source(self) -> Path:
        """The user's source files, extracted from ``source_zip``."""
        return self.root / "source"

    @property
    def source_zip(self) -> Path:
        return self.root / "source.zip"

    @property
    def packages(self) -> Path:
        """Where requirements are installed if the image's site-packages is read-only."""
        return self.root / "packages"

    @property
    def storage_client(self) -> Path:
        """Where the runner installs a storage client if the image has none."""
        return self.root / "client"

    @property
    def mount_root(self) -> Path:
        """The root directory of the user process in a local job that has volumes."""
        return self.root / "root"

    @property
    def inputs(self) -> Path:
        return self.root / "inputs"

    @property
    def work(self) -> Path:
        """The working directory of the user process."""
        return self.root / "work"

    @property
    def call(self) -> Path:
        """The pickled function and its arguments."""
        return self.root / "call.pickle"

    @property
    def instructions(self) -> Path:
        return self.root / "instructions.json"

    @property
    def success_marker(self) -> Path:
        """Exists once the runner has succeeded. Local jobs use it in place of an exit code."""
        return self.root / "succeeded"

    @property
    def value(self) -> Path:
        """The pickled return value, for a job that a script started."""
        return self.root / "value.pickle"

    @property
    def returned(self) -> Path:
        """Exists once the function has returned, though its process may wait for other hosts."""
        return self.root / "returned"

    @property
    def threads_joined(self) -> Path:
        """Exists once Python has joined the threads and processes that the function started."""
        return self.root / "joined"

    @property
    def report(self) -> Path:
        """The ``Result`` that the user process writes for the runner."""
        return self.root / "report.json"

    @property
    def metrics(self) -> Path:
        """The spool file that ``log_metrics()`` appends to."""
        return self.root / "metrics.jsonl"

    @property
    def commit_requests(self) -> Path:
        """The folder in which ``commit()`` creates request files for the runner."""
        return self.root / "commits"

    @property
    def preempted(self) -> Path:
        """Exists once the runner has received SIGTERM."""
        return self.root / "preempted"

    @property
    def polls_preemption(self) -> Path:
        """Exists once the function has called ``preempted()``."""
        return self.root / "listening"

    @property
    def preemption_seen(self) -> Path:
        """Exists once ``preempted()`` has returned True. A return is then not a success."""
        return self.root / "heeded"


@dataclass(frozen=True, kw_only=True)
class Instructions(Document):
    """The settings that the runner passes to the user process."""

    # Folders to add to sys.path, relative to the source folder.
    import_roots: list[str]
    # The local path of each Data input.
    input_paths: list[str]
    # The source path for each mount path.
    mounts: dict[str, str]
    # The hf:// URI to download into each folder.
    data_sets: dict[str, str]
    output_uri: str
    # Whether to report the function's return value.
    keep_value: bool
    # Whether to pickle the return value too, for a script.
    pickles_value: bool
    # Where the requirements came from, for the hint about a missing package.
    requirements_origin: str
    # File descriptor of a pipe that reaches EOF when the runner exits.
    lifeline: int
