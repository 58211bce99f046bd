"""Which nodes a job's pods may run on."""

from __future__ import annotations

import copy
from typing import Any

from airflow_provider_kinetic.core.backends.base import Submission
from airflow_provider_kinetic.core.backends.kubernetes import names
from airflow_provider_kinetic.core.config import accelerators, reservations
from airflow_provider_kinetic.core.config.identity import RUN_LABEL, run_digest
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.exceptions import ConfigurationError

NODE_LOSS_SECONDS = 60
SPOT_LABEL = "cloud.google.com/gke-spot"
FLEX_START_LABEL = "cloud.google.com/gke-flex-start"
RESERVATION_LABEL = "cloud.google.com/reservation-name"
_POOL_LABEL = "cloud.google.com/gke-nodepool"
# A pod that selects by one of these has made its own choice of capacity.
_CAPACITY_LABELS = {
    *(SPOT_LABEL, FLEX_START_LABEL, RESERVATION_LABEL, _POOL_LABEL),
    *("cloud.google.com/gke-provisioning", "cloud.google.com/compute-class"),
    *("cloud.google.com/gke-queued", "kubernetes.io/hostname"),
}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"

# One of the alternatives in a node affinity: expressions that must all hold.
Term = list[dict[str, Any]]


def node_selector(options: JobOptions, *, is_autopilot: bool) -> dict[str, str]:
    hardware, labels = options.hardware, {}
    if hardware.kind != "cpu" and hardware.label not in accelerators.OTHER_LABELS:
        labels[accelerators.MODEL_LABELS[hardware.kind]] = hardware.label
    if hardware.kind == "tpu":
        labels[accelerators.TOPOLOGY_LABEL] = hardware.topology
    if hardware.spot:
        labels[SPOT_LABEL] = "true"
    if options.reservation:
        labels |= reservations.node_labels(options.reservation)
        if is_autopilot:  # The nodes of an ordinary pool do not have this label.
            labels["cloud.google.com/reservation-affinity"] = "specific"
    if options.flex_start:
        labels[FLEX_START_LABEL] = "true"
    return labels


def tolerations(options: JobOptions) -> list[dict[str, Any]]:
    # Only those that apply: Autopilot rejects a GPU toleration on a pod with no GPU.
    hardware, taints = options.hardware, []
    if hardware.kind != "cpu":
        taints.append(accelerators.RESOURCES[hardware.kind])
    if hardware.spot:
        taints.append(SPOT_LABEL)
    if options.flex_start:
        taints.append("cloud.google.com/gke-queued")
    lost = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": NODE_LOSS_SECONDS}
    return [
        *({"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints),
        *({"key": f"node.kubernetes.io/{state}", **lost} for state in ("not-ready", "unreachable")),
    ]


def slice_affinity(job_id: str) -> dict[str, Any]:
    """Keep a job's pods in one node pool, which is one slice, and other jobs' pods out of it.

    Two jobs that each held a part of a slice would wait for each other for ever.
    """
    together = {
        "labelSelector": {"matchLabels": {names.JOB_ID_LABEL: job_id}},
        "matchLabelKeys": [names.ATTEMPT_LABEL],
        "topologyKey": _POOL_LABEL,
    }
    other_jobs = [
        {"key": names.JOB_ID_LABEL, "operator": "Exists"},
        {"key": names.JOB_ID_LABEL, "operator": "NotIn", "values": [job_id]},
    ]
    apart = {
        "labelSelector": {"matchExpressions": other_jobs},
        "namespaceSelector": {},
        "topologyKey": _POOL_LABEL,
    }
    return {"podAffinity": {_REQUIRED: [together]}, "podAntiAffinity": {_REQUIRED: [apart]}}


def with_node_affinity(
    spec: dict[str, Any], submission: Submission, *, is_autopilot: bool
) -> dict[str, Any]:
    """Add what a selector cannot say to a pod's spec, keeping what ``pod_override`` requires."""
    try:
        given = _terms_of(spec)
        choices = (each for each in _expressions(given) if each["operator"] in ("In", "Exists"))
        selected = {*spec["nodeSelector"], *(each["key"] for each in choices)}
        ours = _terms(submission, selected, is_autopilot)
        if not any(ours):
            return spec
        spec = copy.deepcopy(spec)
        combined = [
            {**term, "matchExpressions": [*term.get("matchExpressions", ()), *own]}
            for term in given or [{}]
            for own in ours
        ]
        node_affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    except (AttributeError, KeyError, TypeError):
        raise ConfigurationError(
            "pod_override's affinity has the wrong shape; compare it with a pod's manifest."
        ) from None
    node_affinity[_REQUIRED] = {"nodeSelectorTerms": combined}
    return spec


def other_selectors(spec: dict[str, Any]) -> list[str]:
    """Return what a pod selects beside its accelerator, such as a reservation."""
    usual = {*accelerators.MODEL_LABELS.values(), accelerators.TOPOLOGY_LABEL}
    selectors = sorted(spec.get("nodeSelector", {}).items())
    return [f"{key}={value}" for key, value in selectors if key not in usual]


def avoids_spot(spec: dict[str, Any]) -> bool:
    return _absent(SPOT_LABEL) in _expressions(_terms_of(spec))


def _terms(submission: Submission, selected: set[str], is_autopilot: bool) -> list[Term]:
    options, owner = submission.options, submission.record.owner
    hardware = options.hardware
    common: Term = []
    if others := accelerators.OTHER_LABELS.get(hardware.label):
        key = accelerators.MODEL_LABELS[hardware.kind]
        common.append({"key": key, "operator": "In", "values": [*others, hardware.label]})
    # A queue chooses the capacity itself, and Autopilot makes each pod a node of its own.
    if hardware.kind == "cpu" or options.kueue_queue or is_autopilot:
        return [common]
    if not selected & _CAPACITY_LABELS:
        common += map(_absent, (SPOT_LABEL, FLEX_START_LABEL, RESERVATION_LABEL))
    if submission.profile.site.target != "gke" or selected & {_POOL_LABEL, RUN_LABEL}:
        return [common]
    terms = [[*common, _absent(RUN_LABEL)]]
    if "run_id" in owner:
        own_run = run_digest(owner["dag_id"], owner["run_id"])
        terms.append([*common, {"key": RUN_LABEL, "operator": "In", "values": [own_run]}])
    return terms


def _absent(label: str) -> dict[str, Any]:
    return {"key": label, "operator": "DoesNotExist"}


def _terms_of(spec: dict[str, Any]) -> list[dict[str, Any]]:
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {})
    return list(required.get("nodeSelectorTerms", ()))


def _expressions(terms: list[dict[str, Any]]) -> Term:
    return [each for term in terms for each in term.get("matchExpressions", ())]
