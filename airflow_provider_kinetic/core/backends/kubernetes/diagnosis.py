"""Pure functions that derive an attempt's status from its Job, pods and events."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from airflow_provider_kinetic.core.backends.base import Outlook, Phase, Status
from airflow_provider_kinetic.core.backends.kubernetes import (
    capacity,
    image_digests,
    manifest,
    names,
)
from airflow_provider_kinetic.core.backends.kubernetes.node_labels import NodeLabels
from airflow_provider_kinetic.core.backends.kubernetes.pods import (
    Pod,
    condition,
    finished_hosts,
    latest_event,
    timestamp,
)
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import (
    TIMED_OUT,
    Cause,
    Failure,
    JobRecord,
    Result,
)

DELETED = Status(
    Phase.ENDED,
    failure=Failure(Cause.LOST, "The job ended without a result: its Kubernetes Job is gone."),
)

_HALF_SUBMITTED = Status(
    Phase.ENDED, failure=Failure(Cause.LOST, "The worker died while it submitted the job.")
)
# Explanations of the reasons in a pod's DisruptionTarget condition.
_DISRUPTIONS = {
    "EvictionByEvictionAPI": "its pod was evicted",
    "PreemptionByScheduler": "a pod of higher priority took its place",
    "DeletionByTaintManager": "its node was lost",
    "DeletionByPodGC": "its node was removed",
    "TerminationByKubelet": "its node shut down or ran short of resources",
}
# Values of a pod's status.reason which mean that the kubelet rejected or stopped the pod.
_REFUSED_BY_NODE = re.compile(
    r"OutOf.*|UnexpectedAdmissionError|NodeAffinity|Evicted|Terminated|.*Shutdown"
)

# Seconds to wait for an image pull that keeps failing with a transient error.
IMAGE_PULL_TIMEOUT = 600
# Seconds to wait for an input to mount. On a new node, the FUSE driver may start after the pod.
MOUNT_TIMEOUT = 300
# Restarts after which a sidecar init container counts as failed. Kubernetes restarts it forever,
# and the job would keep waiting.
MAX_INIT_RESTARTS = 3

_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_PERMANENT_ERROR = re.compile(
    r"not found|not present|manifest unknown|denied|unauthorized|forbidden|invalid|couldn't"
    r"|no match for platform|runAsNonRoot",
    re.IGNORECASE,
)
_QUOTA = re.compile(r"exceeded quota: (\S+), requested: (\S+), used: \S+, limited: (\S+)")
_QUOTA_AMOUNT = re.compile(r"([^,=]+)=([^,]+)")


def diagnose(
    record: JobRecord,
    job: Any,
    pods: Sequence[Pod],
    events: Sequence[Any],
    now: float,
    node_labels: NodeLabels,
) -> Status:
    """Return the attempt's status. ``job`` is None if its Kubernetes Job does not exist."""
    status = _status(record, job, pods, events, now, node_labels)
    placed = [pod.placed_at for pod in pods if pod.placed_at]
    if len(placed) >= record.hosts:
        return dataclasses.replace(status, placed_at=max(placed))
    return dataclasses.replace(status, partly_placed_at=min(placed, default=0.0))


def can_change_with_time(pods: Sequence[Pod]) -> bool:
    """Return whether a timeout could change the status without any new event.

    Only pods that are starting or terminating have timeouts.
    """
    return any(p.was_deleted or ("startTime" in p.status and not p.has_started) for p in pods)


def without_job(job: Any) -> Status | None:
    """Return the status of an attempt whose Job is gone or will never start, or else None."""
    if job is None or "deletionTimestamp" in job["metadata"]:
        return DELETED
    return _HALF_SUBMITTED if manifest.held_for(job) == names.FOR_SECRET else None


def _status(
    record: JobRecord,
    job: Any,
    pods: Sequence[Pod],
    events: Sequence[Any],
    now: float,
    node_labels: NodeLabels,
) -> Status:
    if gone := without_job(job):
        return gone
    finished = finished_hosts(job) | {pod.host for pod in pods if pod.has_succeeded}
    if condition(job, "Complete") or len(finished) >= record.hosts:
        return Status(Phase.ENDED)
    job_failure = condition(job, "FailureTarget") or condition(job, "Failed")
    broken = [p for p in pods if p.host not in finished and (p.was_deleted or p.is_over(now))]
    if not (job_failure or broken):
        if len(finished | {pod.host for pod in pods if pod.has_started}) >= record.hosts:
            return Status(Phase.RUNNING)
        queued = condition(job, "Suspended") or condition(job, "Suspended", "False")
        since = timestamp(queued["lastTransitionTime"]) if queued else 0.0
        status = pending_status(record, job, pods, events, now, node_labels)
        return dataclasses.replace(status, since=since)
    # Wait until the Job controller has stopped the other hosts, or a restart would overlap them.
    if not all(pod.is_over(now) for pod in pods):
        return Status(Phase.RUNNING if any(pod.has_started for pod in pods) else Phase.WAITING)
    if job_failure.get("reason") == "DeadlineExceeded":
        return Status(Phase.ENDED, failure=TIMED_OUT)
    for pod in broken:
        if failure := eviction_failure(pod, node_labels.advice.disk):
            return Status(Phase.ENDED, failure=failure)
    failure = first_cause(broken)
    # When a node is lost, the other hosts may fail before Kubernetes notices the loss.
    is_guess = failure.cause is Cause.LOST and any(
        pod.was_deleted and pod.state("running") for pod in broken
    )
    return Status(
        Phase.ENDED,
        failure=Failure(Cause.PREEMPTED, "its node was lost") if is_guess else failure,
        is_guess=is_guess,
        can_restart=True,
        has_log=any(pod.has_started for pod in pods),
    )


def eviction_failure(pod: Pod, disk_advice: str) -> Failure | None:
    """Return the failure of a pod that was evicted for its own memory or disk use, if it was.

    The kubelet marks these evictions as disruptions, but a restart would end the same way.
    """
    message = pod.status.get("message", "") if pod.status.get("reason") == "Evicted" else ""
    if "low on resource: memory" in message:
        return Failure.out_of_memory(None)
    if re.search("ephemeral|EmptyDir", message):
        evicted = f"The pod was evicted: {message.rstrip('. ')}"
        return Failure(Cause.LOST, f"{evicted}; raise disk= ({disk_advice}).")
    return None


def first_cause(broken: Sequence[Pod]) -> Failure:
    """Return the root cause among failed pods: a disruption, else the earliest crash."""
    for pod in broken:
        if reason := _disruption_reason(pod):
            return Failure(Cause.PREEMPTED, reason)
    crashed = [pod for pod in broken if not pod.was_deleted]
    if not crashed:
        return Failure(Cause.PREEMPTED, "its pod was deleted")
    # "~" sorts after every timestamp, so pods without a finish time come last.
    earliest = min(crashed, key=lambda pod: pod.state("terminated").get("finishedAt") or "~")
    return _crash_failure(earliest)


def _disruption_reason(pod: Pod) -> str:
    """Return why the cluster stopped the pod, or '' if it did not."""
    if reason := condition(pod.raw, "DisruptionTarget").get("reason"):
        return _DISRUPTIONS.get(reason, f"the cluster took its pod: {reason}")
    if _REFUSED_BY_NODE.fullmatch(reason := pod.status.get("reason", "")):
        return f"its node turned it away: {reason}"
    # What containerd says of a container that it does not find again when it starts.
    if pod.state("terminated").get("reason") == "Unknown":
        return "its node restarted"
    return ""


def _crash_failure(pod: Pod) -> Failure:
    if failure := _init_failure(pod):
        return failure
    state = pod.state("terminated")
    detail = state.get("message") or pod.status.get("message", "")
    if state.get("reason") == "OOMKilled":
        limit = pod.container.get("resources", {}).get("limits", {}).get("memory")
        return Failure.out_of_memory(f"its memory limit of {limit}" if limit else None)
    if state.get("reason") in ("StartError", "ContainerCannotRun"):
        message = (
            f"The image {pod.container['image']} cannot start ({detail[-300:]}); choose one with "
            "python3 on its PATH."
        )
        return Failure(Cause.ENVIRONMENT, message, retryable=False)
    # A runner that cannot reach the store leaves its result in the pod's termination message.
    with suppress(KineticError):
        if failure := Result.from_json(detail).failure:
            return failure
    how = f"with exit code {state['exitCode']}" if state else "before its container started"
    return Failure(Cause.LOST, f"The job ended without a result: its pod failed {how}.", detail)


class Quota(NamedTuple):
    """A ResourceQuota that prevented an object from being created."""

    name: str
    resources: str
    # Whether the object would fit if nothing else used the quota.
    can_fit: bool


def exceeded_quota(message: str) -> Quota | None:
    """Parse an "exceeded quota" error message. Return None for any other message."""
    if not (match := _QUOTA.search(message)):
        return None
    # Imported here, as the library is slow to load and a cache hit needs none of it.
    from kubernetes.utils.quantity import parse_quantity

    requested = dict(_QUOTA_AMOUNT.findall(match[2]))
    limited = dict(_QUOTA_AMOUNT.findall(match[3]))
    can_fit = all(
        parse_quantity(requested[name]) <= parse_quantity(limited[name]) for name in limited
    )
    return Quota(match[1], ", ".join(limited), can_fit)


def _init_failure(pod: Pod) -> Failure | None:
    """Return the failure of an init container that blocks the main container, if there is one."""
    if pod.has_started:
        return None
    containers = pod.raw["spec"].get("initContainers", ())
    sidecars = {container["name"] for container in containers if container.get("restartPolicy")}
    for status in pod.init_statuses:
        ended = status.get("state", {}).get("terminated")
        if status["name"] in sidecars:
            keeps_failing = status.get("restartCount", 0) >= MAX_INIT_RESTARTS
            ended = status.get("lastState", {}).get("terminated") if keeps_failing else None
        if ended and ended["exitCode"]:
            message = (
                f"The init container {status['name']} failed with exit code {ended['exitCode']} "
                f"({ended.get('reason', 'Error')}); correct it in pod_override."
            )
            return Failure(Cause.ENVIRONMENT, message, ended.get("message", ""))
    return None


def pending_status(
    record: JobRecord,
    job: Any,
    pods: Sequence[Pod],
    events: Sequence[Any],
    now: float,
    node_labels: NodeLabels,
) -> Status:
    """Return the status of a Job whose pods have not all started: waiting, or failed to start."""
    if manifest.held_for(job) == names.FOR_PAUSE:
        what = f"to ask again for {record.hosts} nodes, and holding none"
        return _waiting(what, f"make room for {record.hosts} hosts at once")
    if manifest.held_for(job):
        return Status(Phase.WAITING)
    if job["spec"].get("suspend"):
        return _waiting("to be admitted: the Job is queued or suspended", "check its queue")
    creation = latest_event(events, job["metadata"]["name"], "FailedCreate", "SuccessfulCreate")
    if len(pods) < record.hosts and creation.get("reason") == "FailedCreate":
        message = creation["message"].removeprefix("Error creating: ")
        if "violates PodSecurity" in message and f'"{names.CACHE_VOLUME}"' in message:
            return _without_cache("Pod Security forbids its source; use a persistentVolumeClaim")
        return _not_created(record, message)
    statuses: list[Status] = []
    for pod in pods:
        if unplaced := condition(pod.raw, "PodScheduled", "False"):
            missing = f'persistentvolumeclaim "{pod.cache_claim}" not found'
            if missing in unplaced.get("message", ""):
                return _without_cache(missing)
            reason, remedy = node_labels.why_unplaced(record.accelerator, pod, events)
            status = _waiting(f"for a node: {reason}", remedy, capacity.outlook(pod, events))
            # First, as it matters more than what the hosts that have a node wait for.
            statuses.insert(0, status)
        elif not pod.has_started:
            statuses.append(_scheduled_pod_status(job, pod, events, now))
    for status in statuses:
        if status.failure:
            return status
    statuses.sort(key=lambda status: status.outlook is Outlook.COMING)  # The job needs every node.
    return next((status for status in statuses if status.reason), Status(Phase.WAITING))


def _waiting(what: str, remedy: str = "", outlook: Outlook = Outlook.COMING) -> Status:
    return Status(Phase.WAITING, f"Waiting {what}", remedy, outlook=outlook)


def _failed_to_start(cause: Cause, message: str, retryable: bool = False) -> Status:
    return Status(Phase.ENDED, failure=Failure(cause, message, retryable=retryable))


def _without_cache(why: str) -> Status:
    remedy = "correct the connection's cache_volume, or leave it out"
    text = f"The cache volume cannot be mounted ({why}); {remedy}."
    return _failed_to_start(Cause.CONFIGURATION, text)


def _not_created(record: JobRecord, message: str) -> Status:
    """Return the status for a Job's FailedCreate event with this message."""
    why = message.partition("is forbidden: ")[2] or message
    if quota := exceeded_quota(message):
        if quota.can_fit:
            what = f"for the quota {quota.name}: other pods use its {quota.resources}"
            return _waiting(what, "raise the quota", Outlook.UNCERTAIN)
        if record.choices:  # Another accelerator may fit.
            what = f"for the quota {quota.name}, which allows too little {quota.resources}"
            return _waiting(what, "raise the quota", Outlook.REFUSED)
        remedy = "ask for less or raise the quota"
    elif "serviceaccount" in message and "not found" in message:
        remedy = "create it, or correct the connection's service_account"
    elif "violates PodSecurity" in message:
        remedy = (
            "give the connection the pod_override for Pod Security in docs/reference/connection.md"
        )
    elif re.search("forbidden|invalid|denied", message) and "status unknown" not in message:
        remedy = "change the task's options, or its pod_override, to comply"
    else:
        return _waiting("for the cluster, which cannot create pods at the moment")
    text = f"The cluster refuses the job's pod ({why}); {remedy}."
    return _failed_to_start(Cause.CONFIGURATION, text)


def _scheduled_pod_status(job: Any, pod: Pod, events: Sequence[Any], now: float) -> Status:
    if failure := _init_failure(pod):
        return Status(Phase.ENDED, failure=failure)
    waiting, image = pod.state("waiting"), pod.container["image"]
    subject = "job's container"
    # Init containers start in order, so the first one that is not ready blocks the pod.
    init = next((status for status in pod.init_statuses if not status.get("ready")), None)
    if init:
        waiting, image = init.get("state", {}).get("waiting", {}), init["image"]
        subject = f"init container {init['name']}"
    reason, message = waiting.get("reason"), waiting.get("message", "")[-400:]
    is_permanent = bool(_PERMANENT_ERROR.search(message))
    if reason in _PULL_ERRORS:
        if is_permanent or now > timestamp(pod.status["startTime"]) + IMAGE_PULL_TIMEOUT:
            remedy = "check its name, and that the cluster's nodes may read it"
            if not init and "@" in image and image_digests.is_pinned(job):
                # The retry of a job with no commit takes the tag as it is then.
                is_permanent = False
                remedy = (
                    "the job keeps the image of its first start, so push that again, name another "
                    "to go on with, or clear the task to start afresh"
                )
            whose = f" of the {subject}" if init else ""
            text = f"The image {image}{whose} cannot be pulled ({message}); {remedy}."
            return _failed_to_start(Cause.ENVIRONMENT, text, retryable=not is_permanent)
        return _waiting(f"for the image {image}: the pull failed and will be tried again")
    if reason == "CreateContainerConfigError" and is_permanent:
        text = f"The {subject} cannot be created ({message}); correct env_vars or pod_override."
        return _failed_to_start(Cause.CONFIGURATION, text)
    event = latest_event(events, pod.name, "Pulling", "Pulled", "FailedMount")
    if event.get("reason") == "Pulling":
        return _waiting(f"for the image {image}, which the node is pulling")
    if event.get("reason") == "FailedMount":
        started = pod.status.get("startTime")
        is_overdue = started and now > timestamp(started) + MOUNT_TIMEOUT
        if is_overdue and f'"{names.CACHE_VOLUME}"' in event["message"]:
            return _without_cache(event["message"][-400:])
        if is_overdue and f'"{names.DATA_VOLUME}' in event["message"]:
            text = (
                f"An input cannot be mounted ({event['message'][-400:]}); enable the cluster's "
                "FUSE driver and let the pods' account read the bucket, or leave out fuse=True."
            )
            return _failed_to_start(Cause.CONFIGURATION, text)
        return _waiting(f"for a volume: {event['message']}")
    if init and waiting.get("reason") != "PodInitializing":
        return _waiting(f"for the {subject}")
    return Status(Phase.WAITING)
