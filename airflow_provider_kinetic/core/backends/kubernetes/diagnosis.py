"""From a Job, its pods and their events to a status in plain words. All of it is pure."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from airflow_provider_kinetic.core.backends.base import Phase, Status
from airflow_provider_kinetic.core.backends.kubernetes import capacity, manifest, pending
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
_DISRUPTIONS = {
    "EvictionByEvictionAPI": "its pod was evicted",
    "PreemptionByScheduler": "a pod of higher priority took its place",
    "DeletionByTaintManager": "its node was lost",
    "DeletionByPodGC": "its node was removed",
    "TerminationByKubelet": "its node shut down or ran short of resources",
}
_REFUSED_BY_NODE = re.compile(
    r"OutOf.*|UnexpectedAdmissionError|NodeAffinity|Evicted|Terminated|.*Shutdown"
)


def diagnose(
    record: JobRecord, job: Any, pods: Sequence[Pod], events: Sequence[Any], now: float
) -> Status:
    placings = [condition(pod.raw, "PodScheduled").get("lastTransitionTime") for pod in pods]
    is_placed = len(pods) >= record.hosts and all(placings)
    placed_at = max(timestamp(str(at)) for at in placings) if is_placed else 0.0
    return dataclasses.replace(_status(record, job, pods, events, now), placed_at=placed_at)


def can_change_with_time(pods: Sequence[Pod]) -> bool:
    """Only a pod that is on its way in or out can run out of time."""
    return any(p.was_deleted or ("startTime" in p.status and not p.has_started) for p in pods)


def _status(
    record: JobRecord, job: Any, pods: Sequence[Pod], events: Sequence[Any], now: float
) -> Status:
    if job is None or "deletionTimestamp" in job["metadata"]:
        return DELETED
    if manifest.held_for(job) == "secret":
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
        return dataclasses.replace(pending.diagnose(record, job, pods, events, now), since=since)
    # The Job's controller stops the other hosts. Until it has, a restart would run beside them.
    if not all(pod.is_over(now) for pod in pods):
        return Status(Phase.RUNNING if any(pod.has_started for pod in pods) else Phase.WAITING)
    if job_failure.get("reason") == "DeadlineExceeded":
        return Status(Phase.ENDED, failure=TIMED_OUT)
    if failure := next(filter(None, map(_used_too_much, broken)), None):
        return Status(Phase.ENDED, failure=failure)
    failure = _first_cause(broken)
    # Other hosts may fail for want of a lost node before Kubernetes has noticed that it is.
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


def _used_too_much(pod: Pod) -> Failure | None:
    """The kubelet marks these evictions as disruptions, but a restart would end the same way."""
    message = pod.status.get("message", "") if pod.status.get("reason") == "Evicted" else ""
    if "low on resource: memory" in message:
        return Failure.out_of_memory(None)
    if re.search("ephemeral|EmptyDir", message):
        evicted = f"The pod was evicted: {message.rstrip('. ')}"
        return Failure(Cause.LOST, f"{evicted}; raise disk= ({capacity.DISK_REMEDY}).")
    return None


def _first_cause(broken: Sequence[Pod]) -> Failure:
    for pod in broken:
        if reason := _disruption(pod):
            return Failure(Cause.PREEMPTED, reason)
    crashed = [pod for pod in broken if not pod.was_deleted]
    if not crashed:
        return Failure(Cause.PREEMPTED, "its pod was deleted")
    return _crash(min(crashed, key=lambda pod: pod.state("terminated").get("finishedAt") or "~"))


def _disruption(pod: Pod) -> str:
    if reason := condition(pod.raw, "DisruptionTarget").get("reason"):
        return _DISRUPTIONS.get(reason, f"the cluster took its pod: {reason}")
    if _REFUSED_BY_NODE.fullmatch(reason := pod.status.get("reason", "")):
        return f"its node turned it away: {reason}"
    return ""


def _crash(pod: Pod) -> Failure:
    if failure := pending.init_failure(pod):
        return failure
    ended = pod.state("terminated")
    said = ended.get("message") or pod.status.get("message", "")
    if ended.get("reason") == "OOMKilled":
        limit = pod.container.get("resources", {}).get("limits", {}).get("memory")
        return Failure.out_of_memory(f"its memory limit of {limit}" if limit else None)
    if ended.get("reason") in ("StartError", "ContainerCannotRun"):
        message = (
            f"The image {pod.container['image']} cannot start ({said[-300:]}); choose one with "
            "python3 on its PATH."
        )
        return Failure(Cause.ENVIRONMENT, message, retryable=False)
    with suppress(KineticError):  # A runner that cannot reach the store reports this way.
        if failure := Result.from_json(said).failure:
            return failure
    how = f"with exit code {ended['exitCode']}" if ended else "before its container started"
    return Failure(Cause.LOST, f"The job ended without a result: its pod failed {how}.", said)
