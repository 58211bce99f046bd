"""Explains why a pod is unscheduled, from the scheduler's and the autoscaler's messages."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from airflow_provider_kinetic.core.backends.kubernetes import placement
from airflow_provider_kinetic.core.backends.kubernetes.pods import Pod, condition, latest_event

DISK_REMEDY = (
    "a node's boot disk limits disk=, and a little over half of it can be used; add a pool with a "
    "larger --disk-size"
)
_SCALE_UP_ERROR = re.compile(r"failed: (.+?)\.?(?: Pod is at risk.*)?$", re.DOTALL)
# Autoscaler reasons that only say that a pool is of another kind, or repeat an earlier failure.
_ROUTINE_REASON = re.compile(r"node\(s\)|^Insufficient|backoff")


def why_unplaced(accelerator: str, pod: Pod, events: Sequence[Any]) -> str:
    """Return why the pod has no node.

    Node counts are left out, because they change while the reason stays the same.
    """
    last = latest_event(events, pod.name, "TriggeredScaleUp", "NotTriggerScaleUp", "FailedScaleUp")
    is_declined = last.get("reason") == "NotTriggerScaleUp"
    declined = _parse_reasons(last["message"]) if is_declined else set()
    is_backing_off = any("backoff" in reason for reason in declined)
    # Look up the last failure separately: the autoscaler keeps retrying, and its newer events would
    # hide the cause.
    failure = latest_event(events, pod.name, "FailedScaleUp")
    if failure and (is_backing_off or not is_declined):
        return _why_scaling_failed(failure["message"])
    if is_backing_off:
        return "scaling up failed, and the autoscaler will try again"
    if last.get("reason") == "TriggeredScaleUp":
        return "the cluster is scaling up"

    scheduler_message = condition(pod.raw, "PodScheduled", "False").get("message", "")
    scarce = set(re.findall(r"Insufficient ([\w./-]*\w)", scheduler_message))
    if "ephemeral-storage" in scarce or "Insufficient ephemeral-storage" in declined:
        return f"none that fits {accelerator} has enough free disk; {DISK_REMEDY}"
    if unusual := sorted(reason for reason in declined if not _ROUTINE_REASON.search(reason)):
        return f"the autoscaler adds none: {', '.join(unusual)}"
    if scarce:
        return f"none that fits {accelerator} has enough free {' and '.join(sorted(scarce))}"
    if "pod anti-affinity" in scheduler_message or "pods anti-affinity" in scheduler_message:
        return f"another job holds the {accelerator} slice"
    text = f"the cluster has none available with {accelerator} that this job may use"
    if selectors := placement.other_selectors(pod.raw["spec"]):
        text += f"; it selects {', '.join(selectors)}"
    if placement.avoids_spot(pod.raw["spec"]):
        return f"{text}; spot nodes need spot=True, and others reservation= or flex_start=True"
    return text


def _parse_reasons(message: str) -> set[str]:
    """Return the reasons in a list like "2 max node group size reached, 1 Insufficient cpu"."""
    items = re.split(r"[:,] \d+ ", message)[1:]
    return {item.strip() for item in items}


def _why_scaling_failed(message: str) -> str:
    if "quota" in message.lower():
        return "scaling up failed for lack of Google Cloud quota"
    match = _SCALE_UP_ERROR.search(message)
    if match is None or "out of resources" in match[1]:
        return "scaling up failed for lack of Google Cloud capacity"
    return f"scaling up failed: {match[1]}"
