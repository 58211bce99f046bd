"""Why a job has not started, and whether it ever can."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kubernetes.utils.quantity import parse_quantity

from airflow_provider_kinetic.core.backends.base import Phase, Status
from airflow_provider_kinetic.core.backends.kubernetes import capacity, manifest, names
from airflow_provider_kinetic.core.backends.kubernetes.pods import (
    Pod,
    condition,
    latest_event,
    timestamp,
)
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, JobRecord

# A pull that fails for no lasting reason is tried this long.
IMAGE_PULL_TIMEOUT = 600
# On a new node, the FUSE driver may start after the pod.
MOUNT_TIMEOUT = 300
# A sidecar among the init containers is started again when it fails, and the job waits for it.
MAX_INIT_RESTARTS = 3

_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_LASTING = re.compile(
    r"not found|not present|manifest unknown|denied|unauthorized|forbidden|invalid|couldn't"
    r"|no match for platform|runAsNonRoot",
    re.IGNORECASE,
)
_QUOTA = re.compile(r"exceeded quota: (\S+), requested: (\S+), used: \S+, limited: (\S+)")


class Quota(NamedTuple):
    """A ResourceQuota that refused an object."""

    name: str
    resources: str
    # Whether the object would fit if nothing else used the quota.
    can_fit: bool


def exceeded_quota(message: str) -> Quota | None:
    if not (match := _QUOTA.search(message)):
        return None
    requested, limited = (
        dict(re.findall(r"([^,=]+)=([^,]+)", part)) for part in match.groups()[1:]
    )
    can_fit = all(
        parse_quantity(requested[name]) <= parse_quantity(limited[name]) for name in limited
    )
    return Quota(match[1], ", ".join(limited), can_fit)


def init_failure(pod: Pod) -> Failure | None:
    """Return why an init container keeps the job's own from ever starting, if one does."""
    sidecars = {
        c["name"] for c in pod.raw["spec"].get("initContainers", ()) if c.get("restartPolicy")
    }
    for status in () if pod.has_started else pod.init_statuses:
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
    record: JobRecord, job: Any, pods: Sequence[Pod], events: Sequence[Any], now: float
) -> Status:
    if manifest.held_for(job):
        return Status(Phase.WAITING)
    if job["spec"].get("suspend"):
        return _waiting("to be admitted: the Job is queued or suspended")
    refusal = latest_event(events, job["metadata"]["name"], "FailedCreate", "SuccessfulCreate")
    if len(pods) < record.hosts and refusal.get("reason") == "FailedCreate":
        return _not_created(refusal["message"].removeprefix("Error creating: "))
    statuses = [_pod_status(record, pod, events, now) for pod in pods if not pod.has_started]
    told = (status for status in statuses if status.reason)
    return next((s for s in statuses if s.failure), None) or next(told, Status(Phase.WAITING))


def _waiting(what: str) -> Status:
    return Status(Phase.WAITING, f"Waiting {what}")


def _failed_to_start(cause: Cause, message: str, retryable: bool = False) -> Status:
    return Status(Phase.ENDED, failure=Failure(cause, message, retryable=retryable))


def _not_created(message: str) -> Status:
    why = message.partition("is forbidden: ")[2] or message
    if quota := exceeded_quota(message):
        if quota.can_fit:
            return _waiting(f"for the quota {quota.name}: other pods use its {quota.resources}")
        remedy = "ask for less or raise the quota"
    elif "serviceaccount" in message and "not found" in message:
        remedy = "create it, or correct the connection's service_account"
    elif re.search("forbidden|invalid|denied", message) and "status unknown" not in message:
        remedy = "change the task's options, or its pod_override, to comply"
    else:
        return _waiting("for the cluster, which cannot create pods at the moment")
    return _failed_to_start(
        Cause.CONFIGURATION, f"The cluster refuses the job's pod ({why}); {remedy}."
    )


def _pod_status(record: JobRecord, pod: Pod, events: Sequence[Any], now: float) -> Status:
    if condition(pod.raw, "PodScheduled", "False"):
        return _waiting(f"for a node: {capacity.why_unplaced(record.accelerator, pod, events)}")
    if failure := init_failure(pod):
        return Status(Phase.ENDED, failure=failure)
    waiting, image, subject = pod.state("waiting"), pod.container["image"], "job's container"
    # They start one after another, so the first that is not done is the one in the way.
    init = next((status for status in pod.init_statuses if not status.get("ready")), None)
    if init:
        waiting, image = init.get("state", {}).get("waiting", {}), init["image"]
        subject = f"init container {init['name']}"
    reason, message = waiting.get("reason"), waiting.get("message", "")[-400:]
    lasting = bool(_LASTING.search(message))
    if reason in _PULL_ERRORS:
        if lasting or now > timestamp(pod.status["startTime"]) + IMAGE_PULL_TIMEOUT:
            remedy = "check its name, and that the cluster's nodes may read it"
            whose = f" of the {subject}" if init else ""
            text = f"The image {image}{whose} cannot be pulled ({message}); {remedy}."
            return _failed_to_start(Cause.ENVIRONMENT, text, retryable=not lasting)
        return _waiting(f"for the image {image}: the pull failed and will be tried again")
    if reason == "CreateContainerConfigError" and lasting:
        text = f"The {subject} cannot be created ({message}); correct env_vars or pod_override."
        return _failed_to_start(Cause.CONFIGURATION, text)
    event = latest_event(events, pod.name, "Pulling", "Pulled", "FailedMount")
    if event.get("reason") == "Pulling":
        return _waiting(f"for the image {image}, which the node is pulling")
    if event.get("reason") == "FailedMount":
        is_ours = f'"{names.DATA_VOLUME}' in event["message"]
        if is_ours and now > timestamp(pod.status["startTime"]) + MOUNT_TIMEOUT:
            text = (
                f"An input cannot be mounted ({event['message'][-400:]}); enable the cluster's "
                "FUSE driver and let the pods' account read the bucket, or leave out fuse=True."
            )
            return _failed_to_start(Cause.CONFIGURATION, text)
        return _waiting(f"for a volume: {event['message']}")
    if init and waiting.get("reason") != "PodInitializing":
        return _waiting(f"for the {subject}")
    return Status(Phase.WAITING)
