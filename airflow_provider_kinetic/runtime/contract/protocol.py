"""The JSON documents that Airflow and a job exchange, and the job's environment variables.

They are in the order of a job's life: launch, record, progress and result.
"""

from __future__ import annotations

import dataclasses
import math
import re
import time
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, Self

from airflow_provider_kinetic import exceptions
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.curves import Point, to_json_number
from airflow_provider_kinetic.runtime.contract.documents import Document
from airflow_provider_kinetic.runtime.contract.name_lists import first_few
from airflow_provider_kinetic.runtime.contract.skipped_files import IgnorePattern
from airflow_provider_kinetic.runtime.contract.values import ValueDocument

# The names of environment variables that are set in a job.
ATTEMPT_VARIABLE = "KINETIC_ATTEMPT"
HOST_INDEX_VARIABLE = "KINETIC_HOST_INDEX"
HOST_COUNT_VARIABLE = "KINETIC_HOST_COUNT"
LOCAL_RANK_VARIABLE = "_KINETIC_LOCAL_RANK"
PROCESSES_VARIABLE = "_KINETIC_PROCESSES"
GROUP_VARIABLE = "KINETIC_GROUP"
VIRTUAL_DEVICES_VARIABLE = "KINETIC_VIRTUAL_DEVICES"
SCRATCH_VARIABLE = "KINETIC_SCRATCH_DIR"
OUTPUTS_NAME_VARIABLE = "_KINETIC_OUTPUTS_NAME"
OUTPUT_URI_VARIABLE = "KINETIC_OUTPUT_DIR"
ACCELERATOR_VARIABLE = "KINETIC_ACCELERATOR"
# How many pods of a job with Shards have had this pod's index before it.
REPLACED_VARIABLE = "_KINETIC_REPLACED"
# The file descriptor through which a process of such a job gets its shards.
SHARDS_VARIABLE = "_KINETIC_SHARDS"
# Which of the task's accelerators a pod has, counted from 0.
CHOICE_VARIABLE = "_KINETIC_CHOICE"
# A JSON object with the advice to give when one of the user's own packages cannot be imported.
OWN_PACKAGES_VARIABLE = "_KINETIC_OWN_PACKAGES"
# A JSON object with the text of each .env file that the job reads, which must not enter the store.
DOTENV_VARIABLE = "_KINETIC_DOTENV"
# Starts the name of each variable that holds a secret of the pickled call.
CALL_SECRET_PREFIX = "_KINETIC_CALL_"
# Makes a command's Python wait for a debugger. The module user.startup has this name too.
DEBUG_VARIABLE = "_KINETIC_DEBUG"
# In a GPU job: the newest CUDA that the host's driver supports, such as "12.4".
DRIVER_CUDA_VARIABLE = "_KINETIC_DRIVER_CUDA"
# Set by check_resume. Each attempt's PYTHONHASHSEED is this number plus the attempt's.
HASH_SEED_VARIABLE = "_KINETIC_HASH_SEED"
# The pod's grace period, in seconds.
NOTICE_VARIABLE = "_KINETIC_NOTICE"

# Seconds from SIGTERM to a host's end at a preemption, unless the cloud is known to give less. EC2
# gives two minutes, a little of which passes before the pod is evicted.
NOTICE = 110
# The same after another host has failed, or while the store cannot say why the signal came.
FAILURE_NOTICE = 30
# The same for a job that was stopped.
STOP_NOTICE = 5

# Seconds between saves of an unchanged Activity. The last save shows when a runner died.
HEARTBEAT_INTERVAL = 60.0
# Seconds without progress after which a job counts as stalled, and its stacks are logged.
SILENCE_NOTICE = 600.0


def _read_timestamp(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{value} is no time")
    return float(value)


# Seconds since the epoch.
Timestamp = Annotated[float, _read_timestamp]


# What the worker gives the runner.


class Packages(StrEnum):
    """How the job gets the packages that its function needs."""

    # The job has no requirements, and uses the Python environment as it is.
    PRESENT = "present"
    # The runner uses a cached virtual environment on the local machine.
    CACHED = "cached"
    # The runner installs the requirements that the image lacks.
    INSTALLED = "installed"
    # The image was built with the requirements in it.
    BUNDLED = "bundled"


@dataclass(frozen=True)
class Input:
    """One ``Data`` input of a job, as an argument or as a volume."""

    # A bucket URI, a data set URI, or a path that the job can already read.
    uri: str
    # How many objects an uploaded copy must have.
    objects: int | None = None
    # The path at which the input must appear, or None if the input is an argument.
    volume: str | None = None
    # Whether that path is an existing folder that the runner can download into.
    is_volume_ready: bool = False
    # The URI of the list of an uploaded copy's times, execute bits and links.
    attributes_uri: str = ""
    # An uploaded copy's digest of names and contents, and its size in bytes.
    digest: str = ""
    size: int = 0
    # The local path that the task gave. One in the bundle starts with "./", and is relative to it.
    origin: str = ""
    # Where the pod has the input, if it is mounted and not downloaded.
    mounted_at: str = ""

    @property
    def source(self) -> str:
        """What the input is known by, in every attempt and job."""
        return self.origin or self.uri


@dataclass(frozen=True)
class EarlierOutputs:
    """Files of an earlier job's ``output_dir()`` that a job has, and finds at their old path."""

    job_id: str
    hosts: int
    # The input that has them, or '' if the job's own output_dir() has.
    source: str = ""
    # Their path in the earlier job's output_dir(), and in the input.
    name: str = ""
    inner: str = ""


@dataclass(frozen=True, kw_only=True)
class ShardPlan:
    """A job's ``Shards``, and how its workers share them."""

    count: int
    workers: int
    # What the task gave: a URI, a path, or a list's digest.
    source: str
    pattern: str
    # Where the job reads the files, or '' for a list.
    uri: str
    # The SHA-256 digests of the stored list, and of its shards' keys alone.
    listing: str
    contents: str
    # With ``cache=``: the call's key without its shards, and the digest of each DAG file.
    cache_key: str = ""
    dag_files: dict[str, str] = field(default_factory=dict)
    # Only the shards of jobs that began after this time are reused.
    reuses_since: float = 0.0


def no_such_input(uri: str) -> ConfigurationError:
    """Return the error for a ``Data`` URI that matches no object."""
    return ConfigurationError(f"Data({uri!r}) matches no object; create it or correct the URI.")


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The part of a launch that depends on the accelerator."""

    # The accelerator, as the task spells it.
    accelerator: str
    hosts: int
    # How many processes call the function on each host.
    processes: int
    # The device that each host must have, "gpu" or "tpu". Emulation needs none.
    device: str | None
    chips_per_host: int
    # The default for JAX_PLATFORMS, which makes JAX fail instead of falling back to the CPU.
    jax_platforms: str | None
    # The requirements that are added to the listed ones, such as the accelerator's build of JAX.
    frameworks: list[str]


@dataclass(frozen=True, kw_only=True)
class CallSettings(Document):
    """The part of a launch that the runner hands on to the user processes."""

    job_id: str
    output_uri: str
    # Folders to add to sys.path, relative to the source folder.
    import_roots: list[str]
    # Where the requirements came from, for the hint about a missing package.
    requirements_origin: str
    # Whether to store the function's return value, and whether as a pickle instead of JSON.
    keep_value: bool
    pickles_value: bool = False
    # Whether to wait for a debugger, for how many seconds, and whether in a command's program.
    debug: bool = False
    debug_timeout: float = 600.0
    is_command: bool = False
    # Whether the runner's container holds nothing but the job.
    has_container: bool = False
    # What the job's processes show to its coordinator.
    token: str = field(default="", repr=False)


@dataclass(frozen=True, kw_only=True)
class Launch(Variant, CallSettings):
    """The runner's configuration for one job. It holds secrets, so it never enters a store."""

    store: str
    # The function's Python version, such as "3.12".
    python: str
    # The SHA-256 digests of the pickled call and of the source zip.
    call_digest: str
    source_digest: str
    # The function's working directory, relative to the source folder.
    working_dir: str = "."
    # The patterns of each .kineticignore, by its folder in the source. What they list is not saved.
    ignores: dict[str, list[IgnorePattern]] = field(default_factory=dict)
    inputs: list[Input]
    earlier_outputs: list[EarlierOutputs] = field(default_factory=list)
    packages: Packages
    # The options and requirements that the user lists.
    listed: list[str]
    constraints: list[str]
    # The sources, indexes, overrides and other settings of a project's [tool.uv].
    uv_settings: dict[str, Any] = field(default_factory=dict, repr=False)
    # The first attempt whose packages, image and inputs the job keeps.
    pins_from: int = 1
    # A digest of the task's requirements, Python and image. Pins for any others do not count.
    request_digest: str = ""
    runner_env: dict[str, str] = field(repr=False)
    function_env: dict[str, str] = field(repr=False)
    # The environment variables whose values are masked in the log.
    masked_names: list[str]
    # Whether each host stores its ``ImportedModules``, for the cache or a retry of shards.
    lists_imports: bool = False
    # Earlier jobs of the same task that may have left files in the output location.
    predecessors: list[str] = field(default_factory=list)
    # When the task's execution_timeout expires, in seconds since the epoch.
    deadline: float | None
    # The seconds without progress after which the stacks are logged, and the attempt fails.
    silence_notice: float = SILENCE_NOTICE
    stall_timeout: float | None = None
    # Whether the runner commits for a command that resumes from its own files.
    is_resumable: bool = False
    # Whether ``resume_from=`` has given the job a commit, which even its first attempt restores.
    is_resumed: bool = False
    # Set if the job's hosts are independent workers. Each is then a job of one host.
    shards: ShardPlan | None = None
    # If the job may move between accelerators, the variant for each.
    variants: list[Variant] = field(default_factory=list, repr=False)

    def of_choice(self, index: int) -> Launch:
        return dataclasses.replace(self, **vars(self.variants[index])) if self.variants else self

    def rank_of(self, host: int) -> int:
        """Return the rank that a host's processes are told."""
        return 0 if self.shards else host

    @property
    def requirements(self) -> list[str]:
        """The lines for the installer."""
        return [*self.listed, *self.frameworks]

    @property
    def uris(self) -> list[str]:
        """Every place that the runner reads or writes."""
        shards = [self.shards.uri] if self.shards else []
        return [self.store, self.output_uri, *shards, *(source.uri for source in self.inputs)]


# What is stored when an attempt is submitted.


# The ``place`` of a job on the local machine.
LOCAL_PLACE = "the local machine"


@dataclass(frozen=True, kw_only=True)
class RecordedSite:
    """The part of a ``Site`` that a job's record keeps: which cluster or machine runs it."""

    target: str
    namespace: str = "default"
    kubernetes_conn_id: str | None = None
    project: str | None = None
    zone: str | None = None
    cluster: str | None = None
    # Distinguishes two clusters, or two machines, whose other fields are equal.
    fingerprint: str = ""


def _read_slot(value: str) -> str:
    if not re.fullmatch(r"[\w-]+", value):  # The slot is used in paths and label selectors.
        raise ValueError("its slot is no name")
    return value


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One of the accelerators in a task's list."""

    # As the task spells it.
    name: str
    accelerator: str
    hosts: int
    chips: int
    # In GB. 0 for the CPU, and for a GPU of any model.
    chip_memory: int
    is_spot: bool
    # The image build that must finish before the job can run there.
    build: str | None = None


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The job that computed a cached result."""

    job_id: str
    owner: dict[str, str]
    ended_at: Timestamp

    def note(self, *, names_task: bool) -> str:
        """Return what to say of a cache hit. Not all who may read of it may read this job's DAG."""
        owner = self.owner
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(self.ended_at))
        if "run_id" not in owner:
            source = owner.get("script")
        elif names_task:
            source = f"{owner.get('dag_id')}.{owner.get('task_id')} in the run {owner['run_id']}"
        else:
            source = "another DAG"
        return f"reused the result of {self.job_id}, from {source} at {when}"


@dataclass(frozen=True)
class ResumePoint:
    """The files that ``resume_from=`` gave a job to start with."""

    # None for a location that is no known job's.
    job_id: str | None
    uri: str
    # The number of the earlier job's commit, or None if the files are its outputs.
    commit: int | None
    # A digest of their names and contents.
    digest: str

    def __str__(self) -> str:
        if self.commit is not None:
            return f"commit {self.commit} of {self.job_id}"
        return f"the outputs of {self.job_id}" if self.job_id else f"the files in {self.uri}"


@dataclass(frozen=True, kw_only=True)
class JobRecord(Document):
    """The stored description of one attempt, as it was submitted. It holds no secret."""

    job_id: str
    attempt: int
    slot: Annotated[str, _read_slot]
    accelerator: str
    hosts: int
    output_uri: str
    submitted_at: Timestamp
    # How long the attempt may wait for capacity, in seconds.
    capacity_timeout: float
    max_preemptions: int
    preemptions: int = 0
    try_number: int = 0
    # The task instance or script that the job belongs to.
    owner: dict[str, str] = field(default_factory=dict)
    # Where the attempt runs. Clusters and namespaces may share a store, but not their Jobs.
    location: RecordedSite | None = None
    # The location as English text. Older records have only this field.
    place: str | None = None
    # The image build that must finish before the attempt starts.
    build: str | None = None
    # For a restart, when the first attempt in its chain of restarts was submitted.
    began_at: float | None = None
    # How many chips the attempt holds on all its hosts. 0 if the accelerator is emulated.
    chips: int = 0
    is_spot: bool = False
    # What the function really computes on: "cpu", "gpu" or "tpu". Older records do not say.
    device: str | None = None
    # Whether the job waits for a debugger.
    debug: bool = False
    # The sources of the job's inputs, for lineage.
    inputs: list[str] = field(default_factory=list)
    # False if the outputs are on a server of the user's own, which no cloud's console shows.
    has_console: bool = True
    # The accelerators that the job may move between, if it has several, and the attempt's own.
    choices: list[Choice] = field(default_factory=list)
    choice: int = 0
    fallback_after: float = 0.0
    # The choices with too little device memory.
    outgrown: list[int] = field(default_factory=list)
    # The only host count that can restore the job's last commit, or 0 if any can.
    needs_hosts: int = 0
    # How often the job has been preempted since it moved to this choice.
    choice_preemptions: int = 0
    # How many attempts in a row lacked a node, and when the wait of the first of them began.
    passed_over: int = 0
    waiting_since: float | None = None
    # The memory sizes that the job may step through, if it has several, and the attempt's own.
    memory_sizes: list[str] = field(default_factory=list)
    memory_step: int = 0
    # How many restarts were not for a preemption.
    moves: int = 0
    # How many of those were because the hosts had different images.
    mixed_starts: int = 0
    # For a task with cache=: the key to enter the result under, and why it ran or did not.
    cache_key: str | None = None
    cache_note: str = ""
    # Set if nothing ran, as the cache had the result.
    origin: Origin | None = None
    resumed_from: ResumePoint | None = None
    # How many shards the job has. With any, its hosts are independent workers.
    shards: int = 0
    # With ``cache=``, the key under which its shards are entered.
    shards_key: str = ""

    def __post_init__(self) -> None:
        for index, items in ((self.choice, self.choices), (self.memory_step, self.memory_sizes)):
            if not 0 <= index < max(len(items), 1):
                raise ValueError("it selects what it does not list")

    @property
    def first_submitted_at(self) -> float:
        return self.began_at or self.submitted_at

    @property
    def is_local(self) -> bool:
        if self.location:
            return self.location.target == "local"
        return self.place == LOCAL_PLACE

    @property
    def restarts(self) -> int:
        """How many attempts have come before this one since a worker last submitted the job."""
        return self.preemptions + self.moves

    @property
    def result_hosts(self) -> range:
        """The hosts that write a result. Independent workers write one between them."""
        return range(1 if self.shards else self.hosts)

    @property
    def choice_name(self) -> str:
        return self.choices[self.choice].name if self.choices else self.accelerator

    @property
    def memory(self) -> str | None:
        return self.memory_sizes[self.memory_step] if self.memory_sizes else None

    def on_choice(self, index: int) -> JobRecord:
        """Return the record for running on one of the choices."""
        chosen = self.choices[index]
        return dataclasses.replace(
            self,
            choice=index,
            choice_preemptions=0,
            accelerator=chosen.accelerator,
            hosts=chosen.hosts,
            chips=chosen.chips,
            is_spot=chosen.is_spot,
            device=chosen.accelerator[:3],
            build=chosen.build,
        )


# What is stored while an attempt waits and runs.


@dataclass(frozen=True, kw_only=True)
class SchedulingStatus(Document):
    """An attempt's status before its runner starts, as last seen by a watcher.

    A timestamp of 0 means unset.
    """

    # Why the attempt is waiting.
    reason: str = ""
    # When the image build ended, if the attempt waited for one.
    built_at: Timestamp = 0.0
    # When the attempt's pods were scheduled on nodes.
    placed_at: Timestamp = 0.0
    running_at: Timestamp = 0.0
    # Until when the worker retries the submission, if the cluster did not accept it at once.
    submitting_until: Timestamp = 0.0


class Stage(StrEnum):
    """The phases of an attempt, in order. The values are stored."""

    QUEUE = "queue"
    IMAGE = "image"
    INSTALL = "install"
    DATA = "data"
    RUN = "run"
    UPLOAD = "upload"
    OVER = "over"


def _read_stages(times: dict[str, Any]) -> dict[Stage, float]:
    # Unknown stages are ignored, because a later release may add some.
    return {stage: _read_timestamp(times[stage]) for stage in Stage if stage in times}


@dataclass(frozen=True, kw_only=True)
class Timesheet:
    """What a host's time in one attempt went to, beyond its stages. A time of 0 means unset."""

    # When it had its packages, code and inputs.
    prepared_at: Timestamp = 0.0
    # When the commit that it restored was made: 0 if that does not say, and None with no commit.
    restored_from: Timestamp | None = None
    # The function's first call of preempted(), unless it had saved before.
    first_step_at: Timestamp = 0.0
    # How long the function was blocked in saves, and the start and end of the last of those.
    saving_seconds: Annotated[float, _read_timestamp] = 0.0
    last_saves: list[tuple[Timestamp, Timestamp]] = field(default_factory=list)
    # When the last commit whose part it has stored was made.
    committed_at: Timestamp = 0.0
    # When the function ended, in whatever way.
    returned_at: Timestamp = 0.0


@dataclass(frozen=True, kw_only=True)
class Activity(Document):
    """An attempt's progress: when a host entered each stage, and downsampled metric curves."""

    stages: Annotated[dict[Stage, float], _read_stages] = field(default_factory=dict)
    curves: dict[str, list[Point]] = field(default_factory=dict)
    # Each metric's last step in the commit that the attempt restored.
    restored: dict[str, int] = field(default_factory=dict)
    saved_at: Timestamp = 0.0
    # Earlier releases kept none.
    timesheet: Timesheet | None = None

    @property
    def logged(self) -> set[str]:
        """The metrics that have more than the point which the attempt restored."""
        return {
            name
            for name, points in self.curves.items()
            if any(step != self.restored.get(name) for step, _ in points)
        }

    def to_dict(self) -> dict[str, Any]:
        curves = {
            name: [(step, to_json_number(value)) for step, value in points]
            for name, points in self.curves.items()
        }
        timesheet = self.timesheet and dataclasses.asdict(self.timesheet)
        return {"version": self.VERSION, **vars(self), "curves": curves, "timesheet": timesheet}


@dataclass(frozen=True, kw_only=True)
class Points(Document):
    """A chunk of metrics at full resolution: (step, value, time) rows for each metric name."""

    metrics: dict[str, list[tuple[int, float | str, float]]]

    def to_dict(self) -> dict[str, Any]:
        return {"version": self.VERSION, "metrics": self.metrics}  # asdict's deep copy is slow.


@dataclass(frozen=True, kw_only=True)
class ImportedModules(Document):
    """The paths of the modules that one host imported from its source folder."""

    names: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Cursor(Document):
    """A reader's position in the log: the number of the last line shown, for each host."""

    lines: list[int]


# What is stored when an attempt ends.


class Cause(StrEnum):
    """Why an attempt failed. The values are stored."""

    REMOTE = "remote"
    MEMORY = "memory"
    PREEMPTED = "preempted"
    CAPACITY = "capacity"
    # The attempt lacked a node. The job tries its next accelerator, or the same after a pause.
    PASSED_OVER = "passed_over"
    # The hosts got different images under one tag. The job restarts on one of them.
    MIXED_IMAGES = "mixed_images"
    ENVIRONMENT = "environment"
    PACKAGING = "packaging"
    CONFIGURATION = "configuration"
    TIMEOUT = "timeout"
    STALLED = "stalled"
    STOPPED = "stopped"
    LOST = "lost"


_ERROR_TYPES: dict[Cause, type[exceptions.KineticError]] = {
    Cause.REMOTE: exceptions.RemoteError,
    Cause.MEMORY: exceptions.OutOfMemory,
    Cause.PREEMPTED: exceptions.Preempted,
    Cause.STALLED: exceptions.Stalled,
    Cause.CAPACITY: exceptions.CapacityTimeout,
    Cause.ENVIRONMENT: exceptions.EnvironmentSetupError,
    Cause.PACKAGING: exceptions.PackagingError,
    Cause.CONFIGURATION: exceptions.ConfigurationError,
}


@dataclass(frozen=True)
class Failure:
    """The cause and message of a failed attempt, in a form that can be stored."""

    cause: Cause
    message: str
    traceback: str = ""
    retryable: bool = True
    # The class of the function's exception and its base classes, each as "module:name".
    types: tuple[str, ...] = ()
    # For MEMORY: whether it was the accelerator's memory, and not the host's.
    is_on_device: bool = False
    # Set if the job's last commit can be restored only on this many hosts.
    needs_hosts: int = 0

    @classmethod
    def of(cls, error: exceptions.KineticError) -> Failure:
        """Convert an exception to a failure. ``to_error`` does the reverse."""
        for cause, error_type in _ERROR_TYPES.items():
            if isinstance(error, error_type):
                return cls(cause, str(error), retryable=error.retryable)
        return cls(Cause.LOST, str(error), retryable=error.retryable)

    @classmethod
    def out_of_memory(cls, limit: str | None) -> Failure:
        used = limit or "all the memory of its machine"
        message = f"The job used up {used} and was killed; raise memory= or use smaller batches."
        return cls(Cause.MEMORY, message)

    @classmethod
    def disk_full(cls, folder: object) -> Failure:
        return cls(
            Cause.LOST,
            f"The disk that holds {folder} is full; free some space or, on a cluster, raise disk=.",
        )

    def to_error(self) -> exceptions.KineticError:
        error_type = _ERROR_TYPES.get(self.cause, exceptions.KineticError)
        error = error_type(f"{self.message}\n\n{self.traceback}".rstrip())
        error.retryable = self.retryable
        return error


TOLD_TO_STOP = Failure(Cause.PREEMPTED, "its process was told to stop")
TIMED_OUT = Failure(Cause.TIMEOUT, "The job ran past the task's execution_timeout and was stopped.")


@dataclass(frozen=True, kw_only=True)
class Result(ValueDocument):
    """The return value or failure of one host, or of a whole attempt once that is settled."""

    failure: Failure | None = None
    # For a host, until its files are saved: the names in the outputs that the value refers to.
    outputs: list[str] = field(default_factory=list)
    ended_at: float = 0.0
    # For a whole attempt: when it ended by its hosts' results, or 0 if those do not show it.
    hosts_ended_at: float = 0.0

    @property
    def last_moment(self) -> float:
        return max(self.ended_at, self.hosts_ended_at)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        result = super().from_dict(fields)
        if "failure" not in fields:  # Otherwise any other document would read as a success.
            raise KeyError("failure")
        return result


@dataclass(frozen=True, kw_only=True)
class FinalSummary(Document):
    """The error and output files of an ended attempt, for the UI.

    The worker writes this document, because only the worker knows which secrets to mask.
    """

    # The failure with secrets masked, as in the task's log.
    failure: Failure | None = None
    # Each output file's size in bytes, or None if the outputs cannot be listed.
    outputs: dict[str, int] | None = None
    has_more_outputs: bool = False


@dataclass(frozen=True, kw_only=True)
class CommitExport(Document):
    """The place to which a failed attempt's last commit was copied, with its real file names."""

    number: int
    uri: str
    # The files that were not copied, as the store no longer has what was committed.
    damaged: list[str] = field(default_factory=list)
    # Whether its maker did not know the output location, so that one who does exports again.
    is_provisional: bool = False

    def __str__(self) -> str:
        commit = f"The job's last commit, number {self.number},"
        if not self.damaged:
            return f"{commit} is in {self.uri}"
        return (
            f"{commit} is damaged: {first_few(self.damaged)} changed in the store or is gone. "
            "Check what else writes there, and clear the task to start afresh. Its other files "
            f"are in {self.uri}"
        )
