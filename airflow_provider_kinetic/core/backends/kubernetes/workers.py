"""The status of a Job whose pods are independent workers, which Kubernetes replaces one by one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from airflow_provider_kinetic.core.backends.base import Phase, Status
from airflow_provider_kinetic.core.backends.kubernetes import diagnosis
from airflow_provider_kinetic.core.backends.kubernetes.node_labels import NodeLabels
from airflow_provider_kinetic.core.backends.kubernetes.pods import (
    Pod,
    condition,
    finished_hosts,
    latest_event,
    timestamp,
)
from airflow_provider_kinetic.runtime.contract.protocol import TIMED_OUT, Cause, Failure, JobRecord
from airflow_provider_kinetic.runtime.contract.shards import REPLACE_ME


def diagnose(
    record: JobRecord,
    job: Any,
    pods: Sequence[Pod],
    events: Sequence[Any],
    now: float,
    node_labels: NodeLabels,
) -> Status:
    """Return the attempt's status. It runs while any worker does, and waits while all do."""
    if gone := diagnosis.without_job(job):
        return gone
    if ended := condition(job, "Complete") or condition(job, "Failed"):
        failure = TIMED_OUT if ended.get("reason") == "DeadlineExceeded" else None
        return Status(Phase.ENDED, failure=failure)
    found = ((pod.host, _crash(pod, now, node_labels)) for pod in pods)
    crashes = {number: failure for number, failure in found if failure}
    failed = job.get("status", {}).get("failed", 0)
    if (preemptions := failed - len(crashes)) > record.max_preemptions * record.hosts:
        message = (
            f"The job's {record.hosts} worker(s) were preempted {preemptions} time(s); raise "
            "max_preemptions, or use capacity that is not spot."
        )
        return Status(Phase.ENDED, failure=Failure(Cause.CAPACITY, message))
    live = [pod for pod in pods if not (pod.was_deleted or pod.is_over(now))]
    left = record.hosts - len(finished_hosts(job) | {p.index for p in pods if p.has_succeeded})
    status = diagnosis.pending_status(
        replace(record, hosts=left), job, live, events, now, node_labels
    )
    if status.failure:
        return status
    refusal = latest_event(events, job["metadata"]["name"], "FailedCreate", "SuccessfulCreate")
    is_refused = refusal.get("reason") == "FailedCreate" or job["spec"].get("suspend")
    # Kubernetes pauses before it replaces a pod, which is no wait for a node.
    is_replacing = (failed or len(pods) > len(live)) and len(live) < left and not is_refused
    if any(pod.has_started for pod in live) or is_replacing or not left:
        reason = status.reason and f"Some workers are w{status.reason[1:]}"
        status = Status(Phase.RUNNING, reason)
    else:
        queued = condition(job, "Suspended") or condition(job, "Suspended", "False")
        times = [queued.get("lastTransitionTime"), refusal.get("firstTimestamp")]
        times += [pod.raw["metadata"]["creationTimestamp"] for pod in live]
        status = replace(status, since=max(map(timestamp, filter(None, times)), default=0.0))
    return replace(
        status,
        placed_at=min((pod.placed_at for pod in pods if pod.placed_at), default=0.0),
        started=frozenset(pod.host for pod in pods if pod.has_started),
        workers_left=left,
        crashes=crashes,
    )


def _crash(pod: Pod, now: float, node_labels: NodeLabels) -> Failure | None:
    """Return why a pod ended, unless it was preempted or had nothing more to do."""
    code = pod.state("terminated").get("exitCode")
    if not pod.is_over(now) or code == 0:
        return None
    if evicted := diagnosis.eviction_failure(pod, node_labels.advice.disk):
        return evicted
    failure = diagnosis.first_cause([pod])
    return None if failure.cause is Cause.PREEMPTED or code == REPLACE_ME else failure
