"""Explains why a job's pods have not started, and detects when they never will."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from airflow_provider_kinetic.core.backends.base import Outlook, Phase, Status
from airflow_provider_kinetic.core.backends.kubernetes import capacity, manifest, names
from airflow_provider_kinetic.core.backends.kubernetes.node_labels.base import NodeLabels
from airflow_provider_kinetic.core.backends.kubernetes.pods import (
    Pod,
    condition,
    latest_event,
    timestamp,
)
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, JobRecord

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


def init_failure(pod: Pod) -> Failure | None:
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


def diagnose(
    record: JobRecord,
    job: Any,
    pods: Sequence[Pod],
    events: Sequence[Any],
    now: float,
    node_labels: NodeLabels,
) -> Status:
    """Return the status of a Job whose pods have not all started: waiting, or failed to start."""
    if manifest.held_for(job):
        return Status(Phase.WAITING)
    if job["spec"].get("suspend"):
        return _waiting("to be admitted: the Job is queued or suspended")
    creation = latest_event(events, job["metadata"]["name"], "FailedCreate", "SuccessfulCreate")
    if len(pods) < record.hosts and creation.get("reason") == "FailedCreate":
        return _not_created(record, creation["message"].removeprefix("Error creating: "))
    statuses: list[Status] = []
    for pod in pods:
        if condition(pod.raw, "PodScheduled", "False"):
            reason = node_labels.why_unplaced(record.accelerator, pod, events)
            # First, as it matters more than what the hosts that have a node wait for.
            statuses.insert(0, _waiting(f"for a node: {reason}", capacity.outlook(pod, events)))
        elif not pod.has_started:
            statuses.append(_scheduled_pod_status(pod, events, now))
    for status in statuses:
        if status.failure:
            return status
    return next((status for status in statuses if status.reason), Status(Phase.WAITING))


def _waiting(what: str, outlook: Outlook = Outlook.COMING) -> Status:
    return Status(Phase.WAITING, f"Waiting {what}", outlook=outlook)


def _failed_to_start(cause: Cause, message: str, retryable: bool = False) -> Status:
    return Status(Phase.ENDED, failure=Failure(cause, message, retryable=retryable))


def _not_created(record: JobRecord, message: str) -> Status:
    """Return the status for a Job's FailedCreate event with this message."""
    why = message.partition("is forbidden: ")[2] or message
    if quota := exceeded_quota(message):
        if quota.can_fit:
            what = f"for the quota {quota.name}: other pods use its {quota.resources}"
            return _waiting(what, Outlook.UNCERTAIN)
        if record.choices:  # Another accelerator may fit.
            what = f"for the quota {quota.name}, which allows too little {quota.resources}"
            return _waiting(what, Outlook.REFUSED)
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


def _scheduled_pod_status(pod: Pod, events: Sequence[Any], now: float) -> Status:
    if failure := init_failure(pod):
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
        is_input_volume = f'"{names.DATA_VOLUME}' in event["message"]
        if is_input_volume and now > timestamp(pod.status["startTime"]) + MOUNT_TIMEOUT:
            text = (
                f"An input cannot be mounted ({event['message'][-400:]}); enable the cluster's "
                "FUSE driver and let the pods' account read the bucket, or leave out fuse=True."
            )
            return _failed_to_start(Cause.CONFIGURATION, text)
        return _waiting(f"for a volume: {event['message']}")
    if init and waiting.get("reason") != "PodInitializing":
        return _waiting(f"for the {subject}")
    return Status(Phase.WAITING)
