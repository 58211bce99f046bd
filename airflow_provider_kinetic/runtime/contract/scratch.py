"""A host's scratch directory, whose files connect the runner and the user processes."""

from __future__ import annotations

import fcntl
import functools
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from airflow_provider_kinetic.runtime.contract.group import Ranks
from airflow_provider_kinetic.runtime.contract.protocol import (
    OUTPUTS_NAME_VARIABLE,
    SCRATCH_VARIABLE,
    CallSettings,
)

_RESERVE_BYTES = 256 * 1024
# A folder of output_dir() that is in the commits and not in the outputs. Files in it never change.
RESTART_FOLDER = ".kinetic-restart"


def local_scratch_name(job_id: str, host: int) -> str:
    return f"scratch-{job_id}-{host}"


def pod_outputs_name(job_id: str) -> str:
    """Return the name of ``output_dir()`` in a pod, which a later job can tell from its own."""
    return f"outputs-{job_id}"


class Scratch:
    """The paths inside one host's scratch directory."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # A filler file, deleted at the end so that even a full disk has room for the report.
        self.reserve = root / "reserve"
        # The folder that output_dir() returns.
        self.outputs = root / os.environ.get(OUTPUTS_NAME_VARIABLE, "outputs")
        # The user's source files, extracted from source_zip. They lie deep in a folder that is all
        # the job's, so that what it writes to "../models" is found and saved.
        self.files = root / "files"
        self.source = self.files / "2" / "1" / "source"
        self.source_zip = root / "source.zip"
        # Where the links for files that were not sent lead. The module user.startup has this name.
        self.left_behind = root / "left-behind"
        # Where requirements are installed if the image's site-packages is read-only.
        self.packages = root / "packages"
        # The pins of the earlier attempts, once they have been fetched.
        self.pins = root / "pins.json"
        # Where the runner installs a storage client if the image has none.
        self.storage_client = root / "client"
        # Where the runner installs debugpy if the job has none, and the debugger's status.
        self.debugpy = root / "debugpy"
        self.debugger = root / "debugger.json"
        # The home directory, if the image's cannot be written.
        self.home = root / "home"
        self.inputs = root / "inputs"
        # Where the local jobs of one machine link their inputs, so that the paths last.
        self.shared_inputs = root.parent / "inputs"
        # The list of a job's shards, and a folder for each that this worker holds.
        self.shards = root / "shards"
        # A link to the working directory of the user process, which is in the source folder.
        self.work = root / "work"
        # The pickled function and its arguments.
        self.call = root / "call.pickle"
        self.instructions = root / "instructions.json"
        # Exists once the runner has succeeded. Local jobs use it in place of an exit code.
        self.success_marker = root / "succeeded"
        # The pickled return value, for a job that a script started.
        self.value = root / "value.pickle"
        # Where the stand-ins for Airflow's exceptions can be imported from, if the code uses them.
        self.stand_ins = root / "stand-ins"
        # The spool file that log_metrics() appends to.
        self.metrics = root / "metrics.jsonl"
        # The file to which the user's processes append their first steps and their saves.
        self.time_notes = root / "times.jsonl"
        # Touched by log_metrics() in all but a host's first process, as a sign of progress.
        self.unkept_metrics = root / "unkept-metrics"
        # Where processes dump their stacks. The module user.startup has these names too.
        self.stack_dumps = root / "stacks"
        self.shared_stack_dump = self.stack_dumps / "shared"
        # The folder in which commit() creates request files for the runner.
        self.commit_requests = root / "commits"
        # Copies of the files that a commit is uploading in the background.
        self.snapshot = root / "snapshot"
        # Exists while a commit goes on in the background.
        self.uploading = root / "uploading"
        # The files of the commit to restore, by their digests, while the set-up goes on.
        self.prefetched = root / "prefetched"
        # The last commit, while the function reads the files of other hosts.
        self.fetched = root / "fetched"
        # Exists once the runner has received SIGTERM, or another host's has and all are to stop.
        self.preempted = root / "preempted"
        # Exists once preempted() has returned True. A return is then not a success.
        self.preemption_seen = root / "heeded"

    @classmethod
    def current(cls) -> Scratch | None:
        """Return the scratch directory of the job that this process is in, or None outside one."""
        root = os.environ.get(SCRATCH_VARIABLE)
        return _scratch_at(root) if root else None

    @classmethod
    def own(cls) -> Scratch:
        """Like ``current()``, for code that only runs inside a job. Raises ``KeyError`` outside."""
        return cls(Path(os.environ[SCRATCH_VARIABLE]))

    def process(self, local_rank: int) -> ProcessFiles:
        return ProcessFiles(self.root / "processes" / str(local_rank))

    @functools.cached_property
    def own_process(self) -> ProcessFiles:
        return self.process(Ranks.own().local_rank)

    @contextmanager
    def once(self, name: str) -> Iterator[bool]:
        """Yield whether this process is to do a piece of the host's set-up. The others wait."""
        with (self.root / f"{name}.once").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield os.fstat(file.fileno()).st_size == 0
            file.write("done")

    def create(self) -> None:
        """Create the function's folders, and a filler file that keeps disk space for the result."""
        for directory in (self.outputs, self.commit_requests):
            directory.mkdir(parents=True, exist_ok=True)
        self.reserve.write_bytes(os.urandom(_RESERVE_BYTES))

    def output_stamps(self, *, with_work: bool = True) -> set[tuple[str, int, int]]:
        """Return the path, size and mtime of every file or link where the job may save one."""
        stamps = set()
        folders = (self.outputs, self.files) if with_work else (self.outputs,)
        for parent, subfolders, names in itertools.chain(*map(os.walk, folders)):
            with suppress(OSError):
                names += [name for name in subfolders if Path(parent, name).is_symlink()]
            for name in names:
                with suppress(OSError):
                    status = Path(parent, name).stat()
                    stamps.add((f"{parent}/{name}", status.st_size, status.st_mtime_ns))
        return stamps

    def is_disk_full(self) -> bool:
        with suppress(FileNotFoundError):
            return shutil.disk_usage(self.root).free < 2 * _RESERVE_BYTES
        return False

    def free_space(self) -> None:
        """Delete everything that may be large, but keep the files that record how the job ended."""
        source, copies = (self.files, self.left_behind), (self.snapshot, self.prefetched)
        for folder in (self.outputs, *copies, self.inputs, self.shards, *source, self.packages):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self.reserve, self.source_zip, self.call):
            file.unlink(missing_ok=True)

    def read_instructions(self) -> Instructions:
        return Instructions.from_json(self.instructions.read_bytes())


class ProcessFiles:
    """The paths that belong to one of a host's user processes."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pid = folder / "pid"
        # Its root directory, in a local job that has volumes.
        self.mount_root = folder / "root"
        # Exists once the function has returned, though its process may wait for other hosts.
        self.returned = folder / "returned"
        # Exists once Python has joined the threads and processes that the function started.
        self.threads_joined = folder / "joined"
        # The Result that it writes for the runner.
        self.report = folder / "report.json"
        # A Result with the first failure of one of those threads and processes.
        self.background_failure = folder / "background-failure.json"
        # The exit code of a command's program that failed, in place of a report.
        self.command_exit = folder / "command-exit"
        # Exists while the function polls preempted(), and can stop together with the others.
        self.polls_preemption = folder / "listening"


@functools.cache
def _scratch_at(root: str) -> Scratch:
    # Cached, as a function may call preempted() at every step.
    return Scratch(Path(root))


@dataclass
class LocalInputs:
    """The local paths of a job's inputs, and the set-up that is left to the user process."""

    # The path of each input that is an argument of the function.
    paths: list[str] = field(default_factory=list)
    # Mounts to make: from the path at which an input must appear to its real path.
    mounts: dict[str, str] = field(default_factory=dict)
    # Data sets to download: from the target folder to the data set's URI.
    data_sets: dict[str, str] = field(default_factory=dict)
    # In a local job: from its own copy of a local input to the original.
    originals: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Instructions(CallSettings):
    """What the runner passes to the user process."""

    inputs: LocalInputs
    # File descriptor of a pipe that reaches EOF when the runner exits.
    lifeline: int
