"""The Kubernetes backend, which runs jobs in one namespace."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from typing import Any, ClassVar

from airflow_provider_kinetic.core.aio import PerLoop, in_thread
from airflow_provider_kinetic.core.backends.base import (
    Capabilities,
    Credentials,
    Endpoint,
    Owner,
    Phase,
    QuotaInUse,
    Status,
    Submission,
)
from airflow_provider_kinetic.core.backends.kubernetes import (
    diagnosis,
    image_digests,
    manifest,
    names,
    node_labels,
    restarts,
    workers,
)
from airflow_provider_kinetic.core.backends.kubernetes.api import Api, ApiError
from airflow_provider_kinetic.core.backends.kubernetes.gpu_notes import gpu_notes
from airflow_provider_kinetic.core.backends.kubernetes.pods import Pod, timestamp
from airflow_provider_kinetic.core.backends.kubernetes.watch import JobCache, NamespaceWatch
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.connection import ConnectionConfig, Site
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.pins import ImagePin
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.retry import (
    KEY_ROTATION_TIMEOUT,
    AccessDenied,
    Unavailable,
    backoff_delays,
)

# The verbs that Airflow needs on each resource. deploy/rbac.yaml grants them.
PERMISSIONS = {
    "jobs": ("create", "get", "list", "watch", "patch", "delete"),
    "pods": ("list", "watch"),
    "pods/log": ("get",),
    "events": ("list", "watch"),
    "secrets": ("create", "patch", "delete"),
    "services": ("create", "patch", "delete"),
}
# A log stream is reopened after this long without data, in case its connection is dead.
LOG_SILENCE_SECONDS = 300.0
_RECHECK_SECONDS = 3.0
_LONGEST_TURNOVER_DELAY = 60.0
# How often, and at what interval in seconds, to look whether a deleted Job's pods have gone.
_POD_REMOVAL_CHECKS, _POD_REMOVAL_INTERVAL = 60, 0.5
_REMEDIES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "check the connection's credentials",
    HTTPStatus.FORBIDDEN: "check the namespace, and grant Airflow the role in deploy/rbac.yaml",
    HTTPStatus.NOT_FOUND: "create the namespace or correct its name",
}


class KubernetesBackend:
    """Runs each attempt as an indexed Job with one pod per host, in one namespace."""

    capabilities: ClassVar = Capabilities(
        shares_worker_files=False, runs_images=True, has_nodes=True, visible_to_triggerer=True
    )

    def __init__(self, site: Site, find_endpoint: Callable[[], Endpoint]) -> None:
        self._api = Api(site.namespace, find_endpoint)
        self._node_labels = node_labels.NODE_LABELS[site.node_labels]
        self._watch = PerLoop(lambda: NamespaceWatch.running(self._api))

    @classmethod
    def connect(cls, site: Site, credentials: Credentials) -> KubernetesBackend:
        return cls(site, lambda: credentials.cluster(site))

    @staticmethod
    def hardware_for(requested: Accelerator) -> Accelerator:
        return requested

    @staticmethod
    def check_options(options: JobOptions, conn: ConnectionConfig) -> None:
        node_labels.of_connection(conn).request(options)

    def describe(self, submission: Submission) -> tuple[str, list[str]]:
        hardware, image = submission.options.hardware, submission.image
        where = f"{hardware} in the namespace {self._api.namespace}, from the image {image}"
        return where, gpu_notes(submission) if hardware.kind == "gpu" else []

    async def submit(self, submission: Submission) -> None:
        secret = await in_thread(manifest.secret, submission)
        service = manifest.service(submission)
        async with self._session():
            # The Job is created first, so that the Secret always has an owner.
            job = await self._create_job(await self._job_manifest(submission))
            await self._create("secrets", manifest.owned(secret, job))
            if service:
                await self._create("services", manifest.owned(service, job))
            if manifest.held_for(job):
                await self._release(job, submission.record)

    async def unsuspend(self, record: JobRecord) -> None:
        async with self._session():
            job = await self._call_if_exists("GET", self._job_path(record))
            if job and manifest.held_for(job) in (names.FOR_IMAGE, names.FOR_PAUSE):
                await self._call_if_exists("PATCH", self._job_path(record), manifest.release(job))

    async def pin_image(self, record: JobRecord, image: ImagePin) -> None:
        patch = {
            "metadata": {"annotations": image_digests.as_annotations({image.image: image.digest})}
        }
        async with self._session():
            await self._call_if_exists("PATCH", self._job_path(record), patch)

    async def restart(self, record: JobRecord) -> None:
        path = self._api.path("jobs", names.job(record, attempts_back=1))
        async with self._session():
            if previous := await self._call_if_exists("GET", path):
                elapsed = time.time() - timestamp(previous["metadata"]["creationTimestamp"])
                pods = list(map(Pod, await self._list_pods(previous["metadata"]["name"])))
                job = await self._create_job(restarts.next_job(previous, record, elapsed, pods))
                await self._add_owner(record, job)
                await self._delete("jobs", previous["metadata"]["name"])
            elif record.choices:  # Another watcher may have stopped half-way.
                job = await self._call_if_exists("GET", self._job_path(record))
            else:
                return
            if job and manifest.held_for(job) == names.FOR_PREVIOUS_CHOICE:
                await self._wait_until_pods_leave(names.job(record, attempts_back=1))
                await self._release(job, record)

    async def watch(self, record: JobRecord) -> AsyncGenerator[Status]:
        last: Status | None = None
        refused_at: float | None = None
        async with self._watch.use() as watch:
            with watch.subscribe(names.job(record)) as (cache, changed):
                while last is None or last.phase is not Phase.ENDED:
                    changed.clear()
                    try:
                        with _api_errors():
                            status = await self._status(record, watch, cache)
                        refused_at = None
                    except KineticError as error:
                        if not isinstance(error, Unavailable):
                            refused_at = refused_at or time.monotonic()
                            if time.monotonic() > refused_at + KEY_ROTATION_TIMEOUT:
                                raise
                        was_unknown = last is not None and last.phase is Phase.UNKNOWN
                        status = last if was_unknown else _unknown_status(error)
                    if status is not None and status != last:
                        last = status
                        yield status
                    else:
                        await _wait(changed, _recheck_delay(record, last, cache))

    async def logs(self, record: JobRecord, host: int) -> AsyncGenerator[bytes]:
        query = {"container": names.CONTAINER, "follow": "true", "timestamps": "true"}
        delays = backoff_delays()
        async with self._watch.use() as watch:
            with watch.subscribe(names.job(record)) as (cache, changed):
                while True:
                    changed.clear()
                    pods = _pods(cache.pods.values(), cache)
                    pod = next((p for p in pods if p.host == host and p.has_started), None)
                    if pod is None:
                        await changed.wait()
                        continue
                    path = self._api.path("pods", f"{pod.name}/log")
                    with suppress(KineticError):  # Missed lines are read from the store.
                        stream = self._api.stream(path, LOG_SILENCE_SECONDS, **query)
                        async with aclosing(stream):
                            async for lines in stream:
                                yield b"".join(line.partition(b" ")[2] + b"\n" for line in lines)
                                # sinceTime has whole seconds. The relay drops repeated lines.
                                since = _whole_second(lines[-1])
                                if since != query.get("sinceTime"):
                                    query["sinceTime"] = since
                                    delays = backoff_delays()
                    if pod.is_over(time.time()):
                        return
                    await _wait(changed, next(delays))

    async def preempt(self, record: JobRecord) -> bool:
        async with self._session():
            if not (pods := await self._running_pods(record)):
                return False
            name = pods[min(pods)]
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
            path = self._api.path("pods", f"{name}/eviction")
            return await self._call_if_exists("POST", path, eviction) is not None

    async def exec_command(
        self, record: JobRecord, host: int, words: Sequence[str], is_terminal: bool
    ) -> list[str]:
        options = ["-it" if is_terminal else "-i", f"--container={names.CONTAINER}"]
        program = ["python3", manifest.BOOTSTRAP, "exec", *words]
        return [*await self._kubectl("exec", record, host), *options, "--", *program]

    async def forward_command(self, record: JobRecord, port: int, to: int) -> list[str] | None:
        command = await self._kubectl("port-forward", record, 0)
        return [*command, "--address=127.0.0.1", f"{port}:{to}"]

    async def _kubectl(self, verb: str, record: JobRecord, host: int) -> list[str]:
        async with self._session():
            pods = await self._running_pods(record)
        if host not in pods:
            others = f"; try --host {min(pods)}" if pods and verb == "exec" else ""
            raise KineticError(f"Host {host} of {record.job_id} is not running{others}.")
        return ["kubectl", verb, f"--namespace={self._api.namespace}", f"pod/{pods[host]}"]

    async def _running_pods(self, record: JobRecord) -> dict[int, str]:
        """Return the name of each running host's pod."""
        found = await self._list_pods(names.job(record))
        return {pod.host: pod.name for pod in map(Pod, found) if pod.state("running")}

    async def _list_pods(self, job_name: str) -> list[manifest.Manifest]:
        labels = names.selector({names.JOB_NAME_LABEL: job_name})
        pods, _version = await self._api.list_all("pods", labelSelector=labels)
        return pods

    async def cancel(self, record: JobRecord) -> None:
        async with self._session():
            # Delete the previous attempt first, or a watcher could recreate this one from it.
            if record.restarts:
                await self._delete("jobs", names.job(record, attempts_back=1))
            await self._delete("jobs", names.job(record))
            await self._delete("secrets", names.secret_name(record))
            await self._delete("services", names.secret_name(record))

    async def cancel_all(self, job_id: str) -> None:
        with _api_errors():
            # Kubernetes deletes the Secret and the Service with the Job that owns them.
            for job in await self._list_jobs({names.JOB_ID_LABEL: job_id}):
                await self._delete("jobs", job["metadata"]["name"])

    async def find(self, slot: str | None) -> set[str]:
        jobs = await self._list_jobs({names.SLOT_LABEL: slot} if slot else names.MANAGED_BY)
        return {job["metadata"]["labels"][names.JOB_ID_LABEL] for job in jobs}

    async def owners(self, job_id: str | None) -> dict[str, Owner]:
        jobs = await self._list_jobs({names.JOB_ID_LABEL: job_id} if job_id else names.MANAGED_BY)
        return {
            job["metadata"]["labels"][names.JOB_ID_LABEL]: manifest.owner_of(job) for job in jobs
        }

    async def has_attempt(self, record: JobRecord) -> bool:
        job_names = {names.job(record)}
        if record.restarts:
            job_names.add(names.job(record, attempts_back=1))
        jobs = await self._list_jobs({names.JOB_ID_LABEL: record.job_id})
        return any(job["metadata"]["name"] in job_names for job in jobs)

    async def fingerprint(self) -> str:
        return await self._api.fingerprint()

    async def output_uri(self, job_id: str) -> str | None:
        jobs = await self._list_jobs({names.JOB_ID_LABEL: job_id})
        annotations = jobs[-1]["metadata"].get("annotations", {}) if jobs else {}
        uri: str | None = annotations.get(names.OUTPUTS_ANNOTATION)
        return uri

    async def check(self) -> dict[str, str]:
        required = [(verb, resource) for resource, verbs in PERMISSIONS.items() for verb in verbs]
        try:
            async with self._session():
                missing = [" ".join(pair) for pair in required if not await self._is_allowed(*pair)]
        except KineticError as error:
            return {"cluster": str(error)}
        problem = (
            f"Airflow may not {', '.join(missing)} in the namespace {self._api.namespace}; check "
            "that name, and grant Airflow the role in deploy/rbac.yaml there."
        )
        return {"cluster": "", "permissions": problem if missing else ""}

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[None]:
        """Share one HTTP session among the block's requests, and translate their errors."""
        async with self._api.session.use():
            with _api_errors():
                yield

    async def _call_if_exists(self, method: str, path: str, body: object = None) -> Any:
        """Send a request and return the response, or None if the object does not exist."""
        return await self._api.call(method, path, body, tolerate=HTTPStatus.NOT_FOUND)

    async def _status(
        self, record: JobRecord, watch: NamespaceWatch, cache: JobCache
    ) -> Status | None:
        """Return the attempt's status, or None until the watch has synced."""
        if error := watch.error:
            raise error.with_traceback(None)
        if not watch.has_synced:
            return None

        def diagnose(job: Any, pods: Iterable[Any]) -> Status:
            known, events = _pods(pods, cache), list(cache.events.values())
            rules = workers.diagnose if record.shards else diagnosis.diagnose
            status = rules(record, job, known, events, time.time(), self._node_labels)
            return image_digests.with_image(status, job, known)

        status = diagnose(next(iter(cache.jobs.values()), None), cache.pods.values())
        if status.phase is Phase.WAITING:
            wanted = {record.accelerator, *(choice.accelerator for choice in record.choices)}
            return replace(
                status, turnover_at=max(watch.turnover.get(name, 0.0) for name in wanted)
            )
        if status.failure is None:
            return status
        # The Job watch and the pod watch may each lag, so confirm a failure with fresh reads.
        job = await self._call_if_exists("GET", self._job_path(record))
        return diagnose(job, await self._list_pods(names.job(record)))

    async def _list_jobs(self, labels: dict[str, str]) -> list[Any]:
        with _api_errors():
            jobs, _ = await self._api.list_all("jobs", labelSelector=names.selector(labels))
        return jobs

    def _job_path(self, record: JobRecord) -> str:
        return self._api.path("jobs", names.job(record))

    async def _job_manifest(self, submission: Submission) -> manifest.Manifest:
        """Return the Job's manifest. A dry run reveals whether Kueue assigns a default queue."""
        is_autopilot = (await self._api.endpoint()).is_autopilot
        job, options = manifest.job(submission, is_autopilot=is_autopilot), submission.options
        is_cpu = options.hardware.kind == "cpu" and not submission.alternatives
        if options.kueue_queue or (is_cpu and not submission.record.build):
            return job
        admitted = await self._create("jobs", job, dryRun="All")
        if admitted and (queue := manifest.queue_of(admitted)):
            return manifest.job(_in_queue(submission, queue), is_autopilot=is_autopilot)
        return job

    async def _release(self, job: manifest.Manifest, record: JobRecord) -> None:
        """Let a held Job start or, if its image is being built, hold it for that."""
        patch = manifest.hold(names.FOR_IMAGE) if record.build else manifest.release(job)
        await self._call_if_exists("PATCH", self._job_path(record), patch)

    async def _wait_until_pods_leave(self, job_name: str) -> None:
        """Wait until a deleted Job has no pod that could still be given a node."""
        for _ in range(_POD_REMOVAL_CHECKS):
            pods = await self._list_pods(job_name)
            if all(pod["spec"].get("nodeName") for pod in pods):
                return
            await asyncio.sleep(_POD_REMOVAL_INTERVAL)

    async def _create_job(self, job: manifest.Manifest) -> Any:
        """Create a Job, and return it as the API server stores it, even if it already existed."""
        path = self._api.path("jobs", job["metadata"]["name"])
        return await self._create("jobs", job) or await self._api.call("GET", path)

    async def _add_owner(self, record: JobRecord, job: manifest.Manifest) -> None:
        """Make a restart's Job an owner of the Secret and, for a group, of the Service."""
        name, patch = names.secret_name(record), manifest.owned({}, job)
        await self._call_if_exists("PATCH", self._api.path("secrets", name), patch)
        if record.choices or "subdomain" in job["spec"]["template"]["spec"]:
            await self._call_if_exists("PATCH", self._api.path("services", name), patch)

    async def _create(self, resource: str, body: manifest.Manifest, **query: str) -> Any:
        """Create an object and return it, or return None if it already exists."""
        path = self._api.path(resource)
        try:
            query["fieldValidation"] = "Strict"
            return await self._api.call("POST", path, body, tolerate=0, **query)
        except ApiError as error:
            if quota := diagnosis.exceeded_quota(str(error)):
                raise _quota_error(quota) from None
            is_conflict = error.status == HTTPStatus.CONFLICT
            # Two creations raced to update a quota, or the quota has just been created.
            is_race = is_conflict and "already exists" not in str(error)
            if is_race or "status unknown for quota" in str(error):
                raise Unavailable(f"The cluster is busy ({error}).") from None
            if not is_conflict:
                raise
        return None

    async def _delete(self, resource: str, name: str) -> None:
        options = {"propagationPolicy": "Background"}  # Also deletes a Job's pods.
        await self._call_if_exists("DELETE", self._api.path(resource, name), options)

    async def _is_allowed(self, verb: str, resource: str) -> bool:
        resource, _, subresource = resource.partition("/")
        attributes = {
            "namespace": self._api.namespace,
            "group": "batch" if resource == "jobs" else "",
            "resource": resource,
            "subresource": subresource,
            "verb": verb,
        }
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        review = await self._api.call("POST", path, {"spec": {"resourceAttributes": attributes}})
        return bool(review["status"]["allowed"])


def _in_queue(submission: Submission, queue: str) -> Submission:
    options = replace(submission.options, kueue_queue=queue)
    alternatives = [_in_queue(each, queue) for each in submission.alternatives]
    return replace(submission, options=options, alternatives=alternatives)


def _whole_second(line: bytes) -> str:
    """Return a log line's timestamp, in the node's time zone, without fractions of a second."""
    return re.sub(r"\.\d+", "", line.partition(b" ")[0].decode(errors="replace"))


def _pods(present: Iterable[Any], cache: JobCache) -> list[Pod]:
    """Return the given pods, plus those that the watch saw being deleted."""
    pods = {pod["metadata"]["uid"]: Pod(pod) for pod in present}
    pods |= {uid: Pod(pod, is_gone=True) for uid, pod in cache.deleted_pods.items()}
    return list(pods.values())


def _quota_error(quota: diagnosis.Quota) -> KineticError:
    if quota.can_fit:
        message = f"Other jobs have used up the {quota.resources} of the quota {quota.name}."
        return QuotaInUse(message)
    return ConfigurationError(f"The quota {quota.name} allows no {quota.resources}; raise it.")


def _recheck_delay(record: JobRecord, last: Status | None, cache: JobCache) -> float | None:
    """Return the seconds until the status may change without an event, or None for never.

    A recheck reads only the watch's cache, so it costs no request.
    """
    is_unknown = last is not None and last.phase is Phase.UNKNOWN
    may_change = is_unknown or diagnosis.can_change_with_time(_pods(cache.pods.values(), cache))
    if may_change:
        return _RECHECK_SECONDS
    if last is not None and last.phase is Phase.WAITING:
        # For other jobs' turnover. Waking all that wait at each start and end would cost too much.
        return min(record.capacity_timeout / 20, _LONGEST_TURNOVER_DELAY)
    return None


def _unknown_status(error: KineticError) -> Status:
    return Status(Phase.UNKNOWN, f"The job cannot be seen for now, and is left alone: {error}")


async def _wait(event: asyncio.Event, seconds: float | None) -> None:
    """Wait until the event is set or the timeout expires."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


@contextmanager
def _api_errors() -> Iterator[None]:
    """Turn an ``ApiError`` into ``AccessDenied`` or ``ConfigurationError``, with a remedy."""
    try:
        yield
    except ApiError as error:
        remedy = _REMEDIES.get(error.status, "correct the task's options or pod_override")
        error_class = AccessDenied if error.status in (401, 403) else ConfigurationError
        raise error_class(f"The cluster refused a request ({error}); {remedy}.") from None
