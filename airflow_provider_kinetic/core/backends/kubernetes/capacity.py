"""Explains why a pod is unscheduled, from the messages of the scheduler and autoscalers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from airflow_provider_kinetic.core.backends.base import Outlook
from airflow_provider_kinetic.core.backends.kubernetes import node_affinity
from airflow_provider_kinetic.core.backends.kubernetes.pods import Pod, condition, latest_event

_AUTOSCALER_REASONS = ("TriggeredScaleUp", "NotTriggerScaleUp", "FailedScaleUp")
_SCALE_UP_ERROR = re.compile(r"failed: (.+?)\.?(?: Pod is at risk.*)?$", re.DOTALL)
# Autoscaler reasons that only say that a pool is of another kind, or repeat an earlier failure.
_ROUTINE_REASON = re.compile(r"node\(s\)|^Insufficient|backoff")
# The start of Karpenter's FailedScheduling message. The scheduler has an event of that name too.
_KARPENTER_DECLINED = "Failed to schedule pod, "


@dataclass(frozen=True, kw_only=True)
class Advice:
    """The parts of a reason that depend on the kind of cluster."""

    cloud: str = "cloud"
    disk: str = "a node's disk limits disk=; add nodes with a larger one"
    spot: str = "spot nodes need spot=True"
    # Labels that only repeat the accelerator's name, and so are not listed.
    implied_labels: frozenset[str] = frozenset()


def why_unplaced(
    accelerator: str, pod: Pod, events: Sequence[Any], advice: Advice, avoids_spot: bool
) -> str:
    """Return why the pod has no node.

    Node counts are left out, because they change while the reason stays the same.
    """
    if reason := _karpenters_reason(pod, events):
        return reason
    last = latest_event(events, pod.name, *_AUTOSCALER_REASONS)
    is_declined = last.get("reason") == "NotTriggerScaleUp"
    declined = _parse_reasons(last["message"]) if is_declined else set()
    is_backing_off = any("backoff" in reason for reason in declined)
    # Look up the last failure separately: the autoscaler keeps retrying, and its newer events would
    # hide the cause.
    failure = latest_event(events, pod.name, "FailedScaleUp")
    if failure and (is_backing_off or not is_declined):
        return _why_scaling_failed(failure["message"], advice.cloud)
    if is_backing_off:
        return "scaling up failed, and the autoscaler will try again"
    if last.get("reason") == "TriggeredScaleUp":
        return "the cluster is scaling up"

    scheduler_message = condition(pod.raw, "PodScheduled", "False").get("message", "")
    scarce = set(re.findall(r"Insufficient ([\w./-]*\w)", scheduler_message))
    if "ephemeral-storage" in scarce or "Insufficient ephemeral-storage" in declined:
        return f"none that fits {accelerator} has enough free disk; {advice.disk}"
    if unusual := sorted(reason for reason in declined if not _ROUTINE_REASON.search(reason)):
        return f"the autoscaler adds none: {', '.join(unusual)}"
    if scarce:
        return f"none that fits {accelerator} has enough free {' and '.join(sorted(scarce))}"
    if "pod anti-affinity" in scheduler_message or "pods anti-affinity" in scheduler_message:
        return f"another job holds the {accelerator} slice"
    text = f"the cluster has none available with {accelerator} that this job may use"
    if selectors := _selectors(pod.raw["spec"], advice.implied_labels):
        text += f"; it selects {', '.join(selectors)}"
    return f"{text}; {advice.spot}" if avoids_spot else text


def outlook(pod: Pod, events: Sequence[Any]) -> Outlook:
    """Return whether a node is on its way, by what an autoscaler last said about the pod."""
    last = _karpenters_event(pod, events) or latest_event(events, pod.name, *_AUTOSCALER_REASONS)
    if not last:
        return Outlook.UNCERTAIN
    is_coming = last["reason"] in ("TriggeredScaleUp", "Nominated")
    return Outlook.COMING if is_coming else Outlook.REFUSED


def _karpenters_event(pod: Pod, events: Sequence[Any]) -> dict[str, Any]:
    own = [
        event
        for event in events
        if event.get("reason") == "Nominated"
        or event.get("message", "").startswith(_KARPENTER_DECLINED)
    ]
    return latest_event(own, pod.name, "Nominated", "FailedScheduling")


def _karpenters_reason(pod: Pod, events: Sequence[Any]) -> str | None:
    """Return what Karpenter last said about a pod, or None if it has said nothing."""
    if not (last := _karpenters_event(pod, events)):
        return None
    if last["reason"] == "Nominated":
        return "the cluster is scaling up"
    message = " ".join(last["message"].removeprefix(_KARPENTER_DECLINED).split())
    if "exceed limits" in message:
        return "Karpenter adds none: a NodePool has reached its limits"
    if re.search(r"required offering|no (available )?offering", message):
        return "scaling up failed for lack of capacity"
    # The message lists each pool's overhead and requirements, which would hide the cause.
    causes = re.sub(r"daemonset overhead=\{.*?\}, |, requirements=[^;]*", "", message)
    return f"Karpenter adds none: {causes[:400]}"


def _selectors(spec: dict[str, Any], hidden: frozenset[str]) -> list[str]:
    """Return the labels that a pod requires, each as ``key=value``."""
    selector = spec.get("nodeSelector", {})
    selectors = [f"{key}={value}" for key, value in sorted(selector.items()) if key not in hidden]
    terms = [
        {f"{each['key']}={'|'.join(each['values'])}" for each in term if _is_shown(each, hidden)}
        for term in node_affinity.terms_of(spec)
    ]
    common = set.intersection(*terms) if terms else set()
    alternatives = [" and ".join(sorted(term - common)) for term in terms]
    selectors += sorted(common)
    if alternatives and all(alternatives):
        selectors.append(" or ".join(alternatives))
    return selectors


def _is_shown(expression: node_affinity.Expression, hidden: frozenset[str]) -> bool:
    return expression["operator"] == "In" and expression["key"] not in hidden


def _parse_reasons(message: str) -> set[str]:
    """Return the reasons in a list like "2 max node group size reached, 1 Insufficient cpu"."""
    items = re.split(r"[:,] \d+ ", message)[1:]
    return {item.strip() for item in items}


def _why_scaling_failed(message: str, cloud: str) -> str:
    if "quota" in message.lower():
        return f"scaling up failed for lack of {cloud} quota"
    match = _SCALE_UP_ERROR.search(message)
    if match is None or "out of resources" in match[1]:
        return f"scaling up failed for lack of {cloud} capacity"
    return f"scaling up failed: {match[1]}"
