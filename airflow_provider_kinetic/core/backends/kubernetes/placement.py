"""Node selectors, tolerations and affinities that decide where a job's pods may run."""

from __future__ import annotations

import copy
from typing import Any

from airflow_provider_kinetic.core.backends.base import Submission
from airflow_provider_kinetic.core.backends.kubernetes import names
from airflow_provider_kinetic.core.config import accelerators, reservations
from airflow_provider_kinetic.core.config.identity import RUN_LABEL, run_digest
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.exceptions import ConfigurationError

# Seconds that a pod may stay on a not-ready or unreachable node before it is evicted.
NODE_LOSS_SECONDS = 60
SPOT_LABEL = "cloud.google.com/gke-spot"
FLEX_START_LABEL = "cloud.google.com/gke-flex-start"
RESERVATION_LABEL = "cloud.google.com/reservation-name"
_POOL_LABEL = "cloud.google.com/gke-nodepool"
# Labels that choose a source of capacity. A pod that selects by one gets no default exclusion of
# spot, flex-start and reserved nodes.
_CAPACITY_LABELS = {
    *(SPOT_LABEL, FLEX_START_LABEL, RESERVATION_LABEL, _POOL_LABEL),
    *("cloud.google.com/gke-provisioning", "cloud.google.com/compute-class"),
    *("cloud.google.com/gke-queued", "kubernetes.io/hostname"),
}
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"

# One node selector term: expressions that must all match. A node must match any one term.
Term = list[dict[str, Any]]


def node_selector(options: JobOptions, *, is_autopilot: bool) -> dict[str, str]:
    """Return the node labels for the job's accelerator and source of capacity."""
    hardware = options.hardware
    labels = {}
    if hardware.kind != "cpu" and hardware.label not in accelerators.LABEL_ALIASES:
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
    """Return only the tolerations that the job needs.

    Autopilot rejects a GPU toleration on a pod with no GPU.
    """
    hardware = options.hardware
    taints = []
    if hardware.kind != "cpu":
        taints.append(accelerators.RESOURCES[hardware.kind])
    if hardware.spot:
        taints.append(SPOT_LABEL)
    if options.flex_start:
        taints.append("cloud.google.com/gke-queued")
    on_loss = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": NODE_LOSS_SECONDS}
    node_loss_taints = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
    return [
        *({"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints),
        *({"key": key, **on_loss} for key in node_loss_taints),
    ]


def slice_affinity(job_id: str) -> dict[str, Any]:
    """Return the affinity that gives a job one whole TPU slice (one node pool) to itself.

    Two jobs that each held part of a slice would deadlock.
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
    """Return the pod spec with the node constraints that a ``nodeSelector`` cannot express.

    They are combined with any node affinity that ``pod_override`` requires.
    """
    try:
        user_terms = _terms_of(spec)
        selected = set(spec["nodeSelector"])
        for expr in _expressions(user_terms):
            if expr["operator"] in ("In", "Exists"):
                selected.add(expr["key"])
        our_terms = _required_terms(submission, selected, is_autopilot)
        if not any(our_terms):
            return spec
        spec = copy.deepcopy(spec)
        combined = [
            {**term, "matchExpressions": [*term.get("matchExpressions", ()), *our_term]}
            for term in user_terms or [{}]
            for our_term in our_terms
        ]
        node_affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    except (AttributeError, KeyError, TypeError):
        raise ConfigurationError(
            "pod_override's affinity has the wrong shape; compare it with a pod's manifest."
        ) from None
    node_affinity[_REQUIRED] = {"nodeSelectorTerms": combined}
    return spec


def other_selectors(spec: dict[str, Any]) -> list[str]:
    """Return the pod's node selectors other than its accelerator's, each as ``key=value``."""
    accelerator_labels = {*accelerators.MODEL_LABELS.values(), accelerators.TOPOLOGY_LABEL}
    selectors = sorted(spec.get("nodeSelector", {}).items())
    return [f"{key}={value}" for key, value in selectors if key not in accelerator_labels]


def avoids_spot(spec: dict[str, Any]) -> bool:
    """Return whether the pod's node affinity excludes spot nodes."""
    return _absent(SPOT_LABEL) in _expressions(_terms_of(spec))


def _required_terms(submission: Submission, selected: set[str], is_autopilot: bool) -> list[Term]:
    """Return the job's own affinity terms. ``selected`` has the labels that the pod selects by."""
    options, owner = submission.options, submission.record.owner
    hardware = options.hardware
    common: Term = []
    if others := accelerators.LABEL_ALIASES.get(hardware.label):
        key = accelerators.MODEL_LABELS[hardware.kind]
        common.append({"key": key, "operator": "In", "values": [*others, hardware.label]})
    # Kueue chooses the capacity itself, and Autopilot creates a node for each pod.
    if hardware.kind == "cpu" or options.kueue_queue or is_autopilot:
        return [common]
    if not selected & _CAPACITY_LABELS:
        common += map(_absent, (SPOT_LABEL, FLEX_START_LABEL, RESERVATION_LABEL))
    if submission.conn.site.target != "gke" or selected & {_POOL_LABEL, RUN_LABEL}:
        return [common]
    # Stay off node pools that were created for another DAG run.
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
    return [expr for term in terms for expr in term.get("matchExpressions", ())]
