"""The backend protocol, on a Kubernetes namespace."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from typing import Any, ClassVar

from airflow_provider_kinetic.core.aio import PerLoop, in_thread
from airflow_provider_kinetic.core.backends.base import (
    Capabilities,
    Phase,
    QuotaInUse,
    Status,
    Submission,
)
from airflow_provider_kinetic.core.backends.credentials import Credentials, Endpoint
from airflow_provider_kinetic.core.backends.kubernetes import diagnosis, manifest, names, pending
from airflow_provider_kinetic.core.backends.kubernetes.api import Api, ApiError
from airflow_provider_kinetic.core.backends.kubernetes.pods import Pod, timestamp
from airflow_provider_kinetic.core.backends.kubernetes.watch import JobCache, NamespaceWatch
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.packaging.archive import bootstrap_zip
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.contract.retry import (
    KEY_ROTATION_TIMEOUT,
    AccessDenied,
    Unavailable,
    backoff_delays,
)

# What deploy/rbac.yaml grants.
PERMISSIONS = {
    "jobs": ("create", "get", "list", "watch", "patch", "delete"),
    "pods": ("list", "watch"),
    "pods/log": ("get",),
    "events": ("list", "watch"),
    "secrets": ("create", "patch", "delete"),
    "services": ("create", "patch", "delete"),
}
# A quiet job and a dead connection look alike, so a silent log is opened again.
LOG_SILENCE_SECONDS = 300.0
_SECOND_LOOK_SECONDS = 3.0
_REMEDIES: dict[int, str] = {
    HTTPStatus.UNAUTHORIZED: "check the connection's credentials",
    HTTPStatus.FORBIDDEN: "grant Airflow the role in deploy/rbac.yaml",
    HTTPStatus.NOT_FOUND: "create the namespace or correct its name",
}


class KubernetesBackend:
    """Runs each attempt as an indexed Job with one pod per host, in one namespace."""

    capabilities: ClassVar = Capabilities(
        shares_worker_files=False, runs_images=True, has_nodes=True, visible_to_triggerer=True
    )

    def __init__(self, namespace: str, find_endpoint: Callable[[], Endpoint]) -> None:
        self._api = Api(namespace, find_endpoint)
        self._watch = PerLoop(lambda: NamespaceWatch.running(self._api))

    @classmethod
    def connect(cls, site: Site, credentials: Credentials) -> KubernetesBackend:
        return cls(site.namespace, lambda: credentials.cluster(site))

    @staticmethod
    def hardware_for(requested: Accelerator) -> Accelerator:
        return requested

    def describe(self, submission: Submission) -> tuple[str, list[str]]:
        hardware, image = submission.options.hardware, submission.image
        return f"{hardware} in the namespace {self._api.namespace}, from the image {image}", []

    async def submit(self, submission: Submission) -> None:
        secret = manifest.secret(submission, await in_thread(bootstrap_zip))
        service = manifest.service(submission)
        async with self._api.session.use():
            with _api_errors():
                job = await self._job_for(submission)
                # The Job comes first, so that no Secret is ever without an owner.
                held = await self._create_job(job)
                await self._create("secrets", manifest.owned(secret, held))
                if service:
                    await self._create("services", manifest.owned(service, held))
                if manifest.held_for(held):
                    awaits_image = submission.record.build is not None
                    patch = manifest.hold("image") if awaits_image else manifest.release(held)
                    await self._api.call("PATCH", self._path_of(submission.record), patch)

    async def release(self, record: JobRecord) -> None:
        path, gone = self._path_of(record), HTTPStatus.NOT_FOUND
        async with self._api.session.use():
            with _api_errors():
                job = await self._api.call("GET", path, tolerate=gone)
                if job and manifest.held_for(job) == "image":
                    await self._api.call("PATCH", path, manifest.release(job), tolerate=gone)

    async def restart(self, record: JobRecord) -> None:
        path = self._api.path("jobs", names.job(record, attempts_back=1))
        async with self._api.session.use():
            with _api_errors():
                if previous := await self._api.call("GET", path, tolerate=HTTPStatus.NOT_FOUND):
                    used = time.time() - timestamp(previous["metadata"]["creationTimestamp"])
                    job = await self._create_job(manifest.next_job(previous, record, used))
                    await self._hand_over(record, job)
                    await self._delete("jobs", previous["metadata"]["name"])

    async def watch(self, record: JobRecord) -> AsyncGenerator[Status]:
        last: Status | None = None
        refused_at: float | None = None
        async with self._watch.use() as watch:
            with watch.subscribe(names.job(record)) as (view, changed), _api_errors():
                while last is None or last.phase is not Phase.ENDED:
                    changed.clear()
                    try:
                        status, refused_at = await self._status(record, watch, view), None
                    except KineticError as error:
                        if not isinstance(error, Unavailable):
                            refused_at = refused_at or time.monotonic()
                            if time.monotonic() > refused_at + KEY_ROTATION_TIMEOUT:
                                raise
                        status = last if last and last.phase is Phase.UNKNOWN else _unknown(error)
                    if status is not None and status != last:
                        yield (last := status)
                    else:
                        await _wait(changed, _second_look(last, view))

    async def logs(self, record: JobRecord, host: int) -> AsyncGenerator[bytes]:
        query = {"container": names.CONTAINER, "follow": "true", "timestamps": "true"}
        waits = backoff_delays()
        async with self._watch.use() as watch:
            with watch.subscribe(names.job(record)) as (view, changed):
                while True:
                    changed.clear()
                    pods = _pods(view.pods.values(), view)
                    if not (
                        pod := next((p for p in pods if p.host == host and p.has_started), None)
                    ):
                        await changed.wait()
                        continue
                    path = self._api.path("pods", f"{pod.name}/log")
                    with suppress(KineticError):  # The store has whatever this misses.
                        stream = self._api.stream(path, LOG_SILENCE_SECONDS, **query)
                        async with aclosing(stream):
                            async for lines in stream:
                                yield b"".join(line.partition(b" ")[2] + b"\n" for line in lines)
                                # By whole seconds only, so the relay drops what comes twice.
                                since = _whole_second(lines[-1])
                                if since != query.get("sinceTime"):
                                    query["sinceTime"], waits = since, backoff_delays()
                    if pod.is_over(time.time()):
                        return
                    await _wait(changed, next(waits))

    async def cancel(self, record: JobRecord) -> None:
        # The attempt before goes first, or a watcher could make this one again from it.
        jobs = [names.job(record, attempts_back=1)] * bool(record.preemptions) + [names.job(record)]
        doomed = [("jobs", name) for name in jobs]
        doomed += [(resource, names.shared(record)) for resource in ("secrets", "services")]
        async with self._api.session.use():
            with _api_errors():
                for resource, name in doomed:
                    await self._delete(resource, name)

    async def cancel_all(self, job_id: str) -> None:
        with _api_errors():
            # The Secret and the Service go with their owner.
            for job in await self._jobs_of(job_id):
                await self._delete("jobs", job["metadata"]["name"])

    async def find(self, slot: str | None) -> set[str]:
        labels = names.selector({names.SLOT_LABEL: slot} if slot else names.MANAGED_BY)
        with _api_errors():
            jobs, _ = await self._api.list_all("jobs", labelSelector=labels)
        return {job["metadata"]["labels"][names.JOB_ID_LABEL] for job in jobs}

    async def holds(self, record: JobRecord) -> bool:
        wanted = {names.job(record)}
        if record.preemptions:
            wanted.add(names.job(record, attempts_back=1))
        with _api_errors():
            jobs = await self._jobs_of(record.job_id)
        return any(job["metadata"]["name"] in wanted for job in jobs)

    async def fingerprint(self) -> str:
        return await self._api.fingerprint()

    async def output_uri(self, job_id: str) -> str | None:
        with _api_errors():
            jobs = await self._jobs_of(job_id)
        annotations = jobs[-1]["metadata"].get("annotations", {}) if jobs else {}
        uri: str | None = annotations.get(names.OUTPUTS_ANNOTATION)
        return uri

    async def check(self) -> dict[str, str]:
        wanted = [(verb, resource) for resource, verbs in PERMISSIONS.items() for verb in verbs]
        try:
            async with self._api.session.use():
                with _api_errors():
                    missing = [" ".join(each) for each in wanted if not await self._may(*each)]
        except KineticError as error:
            return {"cluster": str(error)}
        problem = (
            f"Airflow may not {', '.join(missing)} in the namespace {self._api.namespace}; grant "
            "it the role in deploy/rbac.yaml."
        )
        return {"cluster": "", "permissions": problem if missing else ""}

    async def _status(
        self, record: JobRecord, watch: NamespaceWatch, view: JobCache
    ) -> Status | None:
        if error := watch.error:
            raise error.with_traceback(None)
        if not watch.has_synced:
            return None

        def diagnose(job: Any, pods: Iterable[Any]) -> Status:
            events = list(view.events.values())
            return diagnosis.diagnose(record, job, _pods(pods, view), events, time.time())

        status = diagnose(next(iter(view.jobs.values()), None), view.pods.values())
        if status.failure is None:
            return status
        # The watches of Jobs and of pods may each lag, and a failure must not rest on that.
        job = await self._api.call("GET", self._path_of(record), tolerate=HTTPStatus.NOT_FOUND)
        own = names.selector({names.JOB_NAME_LABEL: names.job(record)})
        pods, _ = await self._api.list_all("pods", labelSelector=own)
        return diagnose(job, pods)

    async def _jobs_of(self, job_id: str) -> list[Any]:
        labels = names.selector({names.JOB_ID_LABEL: job_id})
        jobs, _ = await self._api.list_all("jobs", labelSelector=labels)
        return jobs

    def _path_of(self, record: JobRecord) -> str:
        return self._api.path("jobs", names.job(record))

    async def _job_for(self, submission: Submission) -> manifest.Manifest:
        """Return the Job, made for the queue that Kueue would put it in if it names none."""
        is_autopilot = (await self._api.endpoint()).is_autopilot
        job, options = manifest.job(submission, is_autopilot=is_autopilot), submission.options
        if options.kueue_queue or (options.hardware.kind == "cpu" and not submission.record.build):
            return job
        admitted = await self._create("jobs", job, dryRun="All")
        if admitted and (queue := manifest.queue_of(admitted)):
            queued = replace(submission, options=replace(options, kueue_queue=queue))
            return manifest.job(queued, is_autopilot=is_autopilot)
        return job

    async def _create_job(self, job: manifest.Manifest) -> Any:
        path = self._api.path("jobs", job["metadata"]["name"])
        return await self._create("jobs", job) or await self._api.call("GET", path)

    async def _hand_over(self, record: JobRecord, job: manifest.Manifest) -> None:
        """Make a restart's Job an owner of the Secret and the Service."""
        in_group = "subdomain" in job["spec"]["template"]["spec"]
        for resource in ("secrets", "services")[: 1 + in_group]:
            shared, patch = self._api.path(resource, names.shared(record)), manifest.owned({}, job)
            await self._api.call("PATCH", shared, patch, tolerate=HTTPStatus.NOT_FOUND)

    async def _create(self, resource: str, body: manifest.Manifest, **query: str) -> Any:
        """Return the new object, or None if it exists."""
        path = self._api.path(resource)
        try:
            query["fieldValidation"] = "Strict"
            return await self._api.call("POST", path, body, tolerate=0, **query)
        except ApiError as error:
            if quota := pending.exceeded_quota(str(error)):
                raise _quota_error(quota) from None
            if "status unknown for quota" in str(error):  # It was only just made.
                raise Unavailable(f"The cluster is busy ({error}).") from None
            if error.status != HTTPStatus.CONFLICT:
                raise
            if "already exists" not in str(error):  # Two creations raced to update a quota.
                raise Unavailable(f"The cluster is busy ({error}).") from None
        return None

    async def _delete(self, resource: str, name: str) -> None:
        path, with_pods = self._api.path(resource, name), {"propagationPolicy": "Background"}
        await self._api.call("DELETE", path, with_pods, tolerate=HTTPStatus.NOT_FOUND)

    async def _may(self, verb: str, resource: str) -> bool:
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


def _whole_second(line: bytes) -> str:
    """Return a log line's time without its fraction. It is in the node's own time zone."""
    return re.sub(r"\.\d+", "", line.partition(b" ")[0].decode(errors="replace"))


def _pods(present: Iterable[Any], view: JobCache) -> list[Pod]:
    deleted_pods = {uid: Pod(pod, is_gone=True) for uid, pod in view.deleted_pods.items()}
    return list(({pod["metadata"]["uid"]: Pod(pod) for pod in present} | deleted_pods).values())


def _quota_error(quota: pending.Quota) -> KineticError:
    if quota.can_fit:
        return QuotaInUse(
            f"Other jobs have used up the {quota.resources} of the quota {quota.name}."
        )
    return ConfigurationError(f"The quota {quota.name} allows no {quota.resources}; raise it.")


def _second_look(last: Status | None, view: JobCache) -> float | None:
    """Return when to look again though nothing has changed, which costs no request."""
    is_unknown = last is not None and last.phase is Phase.UNKNOWN
    may_change = is_unknown or diagnosis.can_change_with_time(_pods(view.pods.values(), view))
    return _SECOND_LOOK_SECONDS if may_change else None


def _unknown(error: KineticError) -> Status:
    return Status(Phase.UNKNOWN, f"The job cannot be seen for now, and is left alone: {error}")


async def _wait(event: asyncio.Event, seconds: float | None) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


@contextmanager
def _api_errors() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        remedy = _REMEDIES.get(error.status, "correct the task's options or pod_override")
        kind = AccessDenied if error.status in (401, 403) else ConfigurationError
        raise kind(f"The cluster refused a request ({error}); {remedy}.") from None
