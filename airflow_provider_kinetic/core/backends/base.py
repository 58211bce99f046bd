"""The interface that every backend implements, and the values that it takes and returns."""

from __future__ import annotations

import ssl
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Protocol

from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.connection import ConnectionConfig, Site
from airflow_provider_kinetic.core.config.env_vars import JobVariables
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.images.recipe import Recipe
from airflow_provider_kinetic.exceptions import CapacityTimeout
from airflow_provider_kinetic.runtime.contract.pins import ImagePin
from airflow_provider_kinetic.runtime.contract.protocol import Failure, JobRecord, Launch
from airflow_provider_kinetic.runtime.contract.retry import REQUEST_POLICY, Unavailable
from airflow_provider_kinetic.runtime.stores import is_bucket_uri
from airflow_provider_kinetic.runtime.stores.s3.client import S3Access


@dataclass(frozen=True)
class Mount:
    """A pod's volume: a folder of a bucket or, with no bucket, an empty one to copy into."""

    path: str
    bucket: str | None = None
    folder: str = ""


@dataclass(frozen=True, kw_only=True)
class Submission:
    """Everything that a backend needs to start one attempt."""

    record: JobRecord
    launch: Launch
    image: str
    options: JobOptions
    conn: ConnectionConfig
    variables: JobVariables
    mounts: Sequence[Mount] = ()
    # For an image that must be built, unless it has been.
    recipe: Recipe | None = None
    # If the job has several accelerators, the submission for each.
    alternatives: Sequence[Submission] = ()
    # The digest of each image that an earlier attempt ran, by the image's name.
    image_digests: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_group(self) -> bool:
        """Return whether the job's processes need addresses by which to find each other."""
        if self.record.shards:
            return False
        processes = self.record.hosts * self.options.hardware.processes
        return processes > 1 or self.options.backend == "pathways"


class Owner(NamedTuple):
    """Whose job it is, as the backend was told at submission. No job can rewrite this."""

    slot: str
    # The ``owner`` of the job's record. It is empty for a local job of an older release.
    fields: dict[str, str]


class QuotaInUse(Unavailable):
    """Other jobs have used up a quota on the objects that an attempt needs."""

    def timeout_error(self, record: JobRecord) -> CapacityTimeout | None:
        """Return the error to raise if the attempt has waited long enough for the quota."""
        limit = min(record.capacity_timeout, REQUEST_POLICY.outage_timeout)
        if time.time() < record.submitted_at + limit:
            return None
        return CapacityTimeout(f"The job did not start within {limit:g} s. {self} Raise the quota.")


class Phase(Enum):
    """How far an attempt has come, as its backend sees it."""

    WAITING = auto()
    RUNNING = auto()
    ENDED = auto()
    # The backend cannot be reached, which says nothing of the job.
    UNKNOWN = auto()


class Outlook(Enum):
    """Whether an attempt that is waiting will get its nodes."""

    # It has them, one is on its way, or a queue holds the job.
    COMING = auto()
    # Nothing shows that a node is on its way.
    UNCERTAIN = auto()
    # The cluster has said that it cannot provide one now.
    REFUSED = auto()


@dataclass(frozen=True)
class Status:
    """An attempt's state on its backend. It has ended once it has succeeded, failed or gone."""

    phase: Phase
    reason: str = ""
    # What would end that wait, for the error if it lasts too long.
    remedy: str = ""
    # What the backend saw go wrong. ``decide_outcome`` weighs it against the hosts' results.
    failure: Failure | None = None
    # Whether the failure is only a guess, which a host's own error overrides.
    is_guess: bool = False
    # Whether enough of the attempt is left for ``restart``.
    can_restart: bool = False
    # Whether a runner's output can still be read to its end.
    has_log: bool = False
    # When the wait for a node began again, as after a queue suspends a running job.
    since: float = 0.0
    # When a job last started or ended on an accelerator that the attempt waits for.
    turnover_at: float = 0.0
    # When its last host got a node.
    placed_at: float = 0.0
    # When its first host got a node, while another has none.
    partly_placed_at: float = 0.0
    outlook: Outlook = Outlook.COMING
    # The image that its hosts run, once they have started.
    image: ImagePin | None = None
    # For independent workers: the numbers of those that have started, how many have yet to leave,
    # and why any have crashed.
    started: frozenset[int] = frozenset()
    workers_left: int = 0
    crashes: Mapping[int, Failure] = field(default_factory=dict)


@dataclass(frozen=True)
class Endpoint:
    """The address, TLS settings and credentials of a cluster's API server."""

    url: str
    tls: ssl.SSLContext
    # Returns the Authorization header. Called before each request to refresh a token; may block.
    authorization: Callable[[], str | None]
    server_name: str | None = None
    proxy: str | None = None
    is_autopilot: bool = False


class Credentials(Protocol):
    """Supplies credentials for a site. It may block, and is asked again after they are denied."""

    def google(self, site: Site) -> Any:
        """Return Google credentials, or None for the environment's."""

    def s3(self, site: Site) -> S3Access:
        """Return the address and credentials of the S3 server."""

    def cluster(self, site: Site) -> Endpoint:
        """Return the address and credentials of the site's Kubernetes API server."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a backend can do. Other code asks these, and never which backend it has."""

    # Jobs can read and write the worker's paths, so local inputs need no upload.
    shares_worker_files: bool
    # Jobs run in a container image. Otherwise they have the worker's Python and packages.
    runs_images: bool
    # Jobs hold a cluster's nodes, which cost money and come from node pools.
    has_nodes: bool
    # A triggerer on another machine can watch a job, so tasks defer by default.
    visible_to_triggerer: bool

    def may_open(self, uri: str) -> bool:
        """Return whether to open a location that was read from the store.

        A pod can rewrite such a location, and must not be able to have this machine's files read.
        """
        return is_bucket_uri(uri) or self.shares_worker_files


class Backend(Protocol):
    """A place that runs jobs: this machine, or a Kubernetes namespace."""

    capabilities: ClassVar[Capabilities]

    @classmethod
    def connect(cls, site: Site, credentials: Credentials) -> Backend:
        """Return the backend for a site. It makes no request."""

    @staticmethod
    def hardware_for(requested: Accelerator) -> Accelerator:
        """Return the hardware that a job really gets when it asks for ``requested``."""

    @staticmethod
    def check_options(options: JobOptions, conn: ConnectionConfig) -> None:
        """Raise ``ConfigurationError`` for an option that the backend cannot honour."""

    def describe(self, submission: Submission) -> tuple[str, list[str]]:
        """Return where a job will run and any notes about that, in words for the task's log."""

    async def submit(self, submission: Submission) -> None:
        """Start an attempt. Doing so for one that exists changes nothing."""

    async def unsuspend(self, record: JobRecord) -> None:
        """Let an attempt start that was held back, for the build in its record or for a pause."""

    async def pin_image(self, record: JobRecord, image: ImagePin) -> None:
        """Have the attempt's restarts run this image, even if its hosts are gone by then."""

    async def restart(self, record: JobRecord) -> None:
        """Replace the attempt before this one, if it is still there, with this one."""

    def watch(self, record: JobRecord) -> AsyncGenerator[Status]:
        """Yield the attempt's status now and at each change, up to its end."""

    def logs(self, record: JobRecord, host: int) -> AsyncGenerator[bytes]:
        """Yield whole lines of a runner's output as they come. Some may repeat or be missing."""

    async def preempt(self, record: JobRecord) -> bool:
        """Give host 0 the notice that it gets when it loses its node. Return whether it ran."""

    async def exec_command(
        self, record: JobRecord, host: int, words: Sequence[str], is_terminal: bool
    ) -> list[str]:
        """Return the command with which a person runs ``words`` on a running host."""

    async def forward_command(self, record: JobRecord, port: int, to: int) -> list[str] | None:
        """Return the command that forwards a local port to host 0's, or None if that is here."""

    async def cancel(self, record: JobRecord) -> None:
        """Stop the attempt if it runs, and remove all of it that is not in the store."""

    async def cancel_all(self, job_id: str) -> None:
        """Stop whichever attempts of a job there are, for when the store cannot say."""

    async def find(self, slot: str | None) -> set[str]:
        """Return the ids of the jobs, in one slot or in all, of which anything is left."""

    async def owners(self, job_id: str | None) -> dict[str, Owner]:
        """Return by id the owner of one job or of all, if anything is left of them."""

    async def has_attempt(self, record: JobRecord) -> bool:
        """Return whether the attempt exists here, or the one that it is to restart from."""

    async def fingerprint(self) -> str:
        """Return a hash that tells apart two clusters or machines with the same settings."""

    async def output_uri(self, job_id: str) -> str | None:
        """Return a job's output location as it was submitted, which no job can rewrite."""

    async def check(self) -> dict[str, str]:
        """Return each thing that the backend needs, with what is wrong with it or else ''."""
