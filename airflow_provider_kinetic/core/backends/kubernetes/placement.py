"""The tolerations and affinities that decide where a job's pods may run."""

from __future__ import annotations

from typing import Any

from airflow_provider_kinetic.core.backends.base import Submission
from airflow_provider_kinetic.core.backends.kubernetes import names, node_affinity
from airflow_provider_kinetic.core.backends.kubernetes.node_affinity import REQUIRED
from airflow_provider_kinetic.core.backends.kubernetes.node_labels.base import (
    NodeLabels,
    NodeRequest,
)
from airflow_provider_kinetic.core.config.accelerators import RESOURCES, Accelerator
from airflow_provider_kinetic.exceptions import ConfigurationError

# Seconds that a pod may stay on a not-ready or unreachable node before it is evicted.
NODE_LOSS_SECONDS = 60


def tolerations(hardware: Accelerator, request: NodeRequest) -> list[dict[str, Any]]:
    """Return only the tolerations that the job needs.

    Autopilot rejects a GPU toleration on a pod with no GPU.
    """
    taints = [] if hardware.kind == "cpu" else [RESOURCES[hardware.kind]]
    taints += request.taints
    on_loss = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": NODE_LOSS_SECONDS}
    node_loss_taints = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
    return [
        *({"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints),
        *({"key": key, **on_loss} for key in node_loss_taints),
    ]


def slice_affinity(job_id: str, slice_label: str) -> dict[str, Any]:
    """Return the affinity that gives a job one whole TPU slice to itself.

    Two jobs that each held part of a slice would deadlock.
    """
    together = {
        "labelSelector": {"matchLabels": {names.JOB_ID_LABEL: job_id}},
        "matchLabelKeys": [names.ATTEMPT_LABEL],
        "topologyKey": slice_label,
    }
    other_jobs = [
        {"key": names.JOB_ID_LABEL, "operator": "Exists"},
        {"key": names.JOB_ID_LABEL, "operator": "NotIn", "values": [job_id]},
    ]
    apart = {
        "labelSelector": {"matchExpressions": other_jobs},
        "namespaceSelector": {},
        "topologyKey": slice_label,
    }
    return {"podAffinity": {REQUIRED: [together]}, "podAntiAffinity": {REQUIRED: [apart]}}


def with_node_affinity(
    spec: dict[str, Any], submission: Submission, node_labels: NodeLabels
) -> dict[str, Any]:
    """Return the pod spec with the node constraints that a ``nodeSelector`` cannot express.

    They are combined with any node affinity that ``pod_override`` requires.
    """
    try:
        exclusions = node_labels.exclusions(submission, node_affinity.selected_labels(spec))
        spec = node_affinity.with_terms(spec, node_labels.request(submission.options).terms)
        return node_affinity.with_terms(spec, exclusions)
    except (AttributeError, KeyError, TypeError):
        raise ConfigurationError(
            "pod_override's affinity has the wrong shape; compare it with a pod's manifest."
        ) from None
