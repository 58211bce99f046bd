"""Pure functions that derive an attempt's status from its Job, pods and events."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from airflow_provider_kinetic.core.backends.base import Phase, Status
from airflow_provider_kinetic.core.backends.kubernetes import manifest, names, pending
from airflow_provider_kinetic.core.backends.kubernetes.node_labels.base import NodeLabels
from airflow_provider_kinetic.core.backends.kubernetes.pods import (
    Pod,
    condition,
    finished_hosts,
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


def diagnose(
    record: JobRecord,
    job: Any,
    pods: Sequence[Pod],
    events: Sequence[Any],
    now: float,
    node_labels: NodeLabels,
) -> Status:
    """Return the attempt's status. ``job`` is None if its Kubernetes Job does not exist."""
    scheduled_times = [condition(pod.raw, "PodScheduled").get("lastTransitionTime") for pod in pods]
    is_placed = len(pods) >= record.hosts and all(scheduled_times)
    placed_at = max(timestamp(str(at)) for at in scheduled_times) if is_placed else 0.0
    status = _status(record, job, pods, events, now, node_labels)
    return dataclasses.replace(status, placed_at=placed_at)


def can_change_with_time(pods: Sequence[Pod]) -> bool:
    """Return whether a timeout could change the status without any new event.

    Only pods that are starting or terminating have timeouts.
    """
    return any(p.was_deleted or ("startTime" in p.status and not p.has_started) for p in pods)


def _status(
    record: JobRecord,
    job: Any,
    pods: Sequence[Pod],
    events: Sequence[Any],
    now: float,
    node_labels: NodeLabels,
) -> Status:
    if job is None or "deletionTimestamp" in job["metadata"]:
        return DELETED
    if manifest.held_for(job) == names.FOR_SECRET:
        return _HALF_SUBMITTED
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
        status = pending.diagnose(record, job, pods, events, now, node_labels)
        return dataclasses.replace(status, since=since)
    # Wait until the Job controller has stopped the other hosts, or a restart would overlap them.
    if not all(pod.is_over(now) for pod in pods):
        return Status(Phase.RUNNING if any(pod.has_started for pod in pods) else Phase.WAITING)
    if job_failure.get("reason") == "DeadlineExceeded":
        return Status(Phase.ENDED, failure=TIMED_OUT)
    for pod in broken:
        if failure := _eviction_failure(pod, node_labels.advice.disk):
            return Status(Phase.ENDED, failure=failure)
    failure = _first_cause(broken)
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


def _eviction_failure(pod: Pod, disk_advice: str) -> Failure | None:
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


def _first_cause(broken: Sequence[Pod]) -> Failure:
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
    return ""


def _crash_failure(pod: Pod) -> Failure:
    if failure := pending.init_failure(pod):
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
