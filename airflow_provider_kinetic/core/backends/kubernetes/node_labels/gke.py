"""The node labels of Google Kubernetes Engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_provider_kinetic.core.backends.base import Submission
from airflow_provider_kinetic.core.backends.kubernetes import capacity
from airflow_provider_kinetic.core.backends.kubernetes.node_affinity import Term, absent, one_of
from airflow_provider_kinetic.core.backends.kubernetes.node_labels.base import (
    SAFE_TO_EVICT,
    NodeLabels,
    NodeRequest,
)
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.identity import RUN_LABEL, run_digest
from airflow_provider_kinetic.core.config.option_rules import RESERVATION_PATH
from airflow_provider_kinetic.core.config.options import JobOptions

_MODEL_LABELS = {
    "gpu": "cloud.google.com/gke-accelerator",
    "tpu": "cloud.google.com/gke-tpu-accelerator",
}
_TOPOLOGY_LABEL = "cloud.google.com/gke-tpu-topology"
# Kinetic's label for TPU v3 nodes, and the labels that GKE gives them.
_ALIASES = {"tpu-v3-podslice": ("tpu-v3-device", "tpu-v3-slice")}
_SPOT_LABEL = "cloud.google.com/gke-spot"
_FLEX_START_LABEL = "cloud.google.com/gke-flex-start"
_RESERVATION_LABEL = "cloud.google.com/reservation-name"
_POOL_LABEL = "cloud.google.com/gke-nodepool"
_QUEUED_LABEL = "cloud.google.com/gke-queued"
# Labels that choose a source of capacity. A pod that selects by one gets no default exclusion of
# spot, flex-start and reserved nodes.
_CAPACITY_LABELS = {
    *(_SPOT_LABEL, _FLEX_START_LABEL, _RESERVATION_LABEL, _POOL_LABEL, _QUEUED_LABEL),
    *("cloud.google.com/gke-provisioning", "cloud.google.com/compute-class"),
    "kubernetes.io/hostname",
}


class GkeLabels(NodeLabels):
    """GKE's labels. Only they can ask for TPUs, flex-start and Google's reservations."""

    setting = "'gke'"
    advice = capacity.Advice(
        cloud="Google Cloud",
        disk=(
            "a node's boot disk limits disk=, and a little over half of it can be used; add a pool "
            "with a larger --disk-size"
        ),
        spot="spot nodes need spot=True, and others reservation= or flex_start=True",
        implied_labels=frozenset({*_MODEL_LABELS.values(), _TOPOLOGY_LABEL, RUN_LABEL}),
    )

    def __init__(self, *, is_autopilot: bool = False) -> None:
        self._is_autopilot = is_autopilot

    def request(self, options: JobOptions) -> NodeRequest:
        hardware = options.hardware
        self._check(hardware)
        selector: dict[str, str] = {}
        term: Term = []
        taints = []
        if others := _ALIASES.get(hardware.label):
            term.append(one_of(_MODEL_LABELS[hardware.kind], *others, hardware.label))
        elif hardware.label:
            selector[_MODEL_LABELS[hardware.kind]] = hardware.label
        if hardware.topology:
            selector[_TOPOLOGY_LABEL] = hardware.topology
        if hardware.spot:
            selector[_SPOT_LABEL] = "true"
            taints.append(_SPOT_LABEL)
        if options.reservation:
            selector |= _reservation_labels(options.reservation)
            if self._is_autopilot:  # The nodes of an ordinary pool do not have this label.
                selector["cloud.google.com/reservation-affinity"] = "specific"
        if options.flex_start:
            selector[_FLEX_START_LABEL] = "true"
            taints.append(_QUEUED_LABEL)
        return NodeRequest(
            selector=selector,
            terms=[term],
            taints=taints,
            # Autopilot does not add a spot node for a pod that is marked unsafe to evict.
            annotations={} if self._is_autopilot and hardware.spot else SAFE_TO_EVICT,
            slice_label=_POOL_LABEL if hardware.kind == "tpu" and hardware.hosts > 1 else None,
        )

    def exclusions(self, submission: Submission, selected: set[str]) -> list[Term]:
        options, owner = submission.options, submission.record.owner
        # Kueue chooses the capacity itself, and Autopilot creates a node for each pod.
        if options.hardware.kind == "cpu" or options.kueue_queue or self._is_autopilot:
            return [[]]
        common: Term = []
        if not selected & _CAPACITY_LABELS:
            common += map(absent, (_SPOT_LABEL, _FLEX_START_LABEL, _RESERVATION_LABEL))
        if submission.conn.site.target != "gke" or selected & {_POOL_LABEL, RUN_LABEL}:
            return [common]
        # Stay off node pools that were created for another DAG run.
        terms = [[*common, absent(RUN_LABEL)]]
        if "run_id" in owner:
            terms.append([*common, one_of(RUN_LABEL, run_digest(owner["dag_id"], owner["run_id"]))])
        return terms

    def options_for(self, labels: Mapping[str, str]) -> dict[str, Any]:
        options = {
            "flex_start": labels.get(_FLEX_START_LABEL) == "true",
            "reservation": labels.get(_RESERVATION_LABEL),
        }
        return {name: value for name, value in options.items() if value}

    def _not_spot(self) -> Term:
        return [absent(_SPOT_LABEL)]

    def _check(self, hardware: Accelerator) -> None:
        if hardware.model and not hardware.label:
            remedy = "choose a GPU that Google has or, for another cluster, set node_labels"
            raise self._refusal(hardware.name, remedy)
        if self._is_autopilot and hardware.kind == "gpu" and not hardware.model:
            raise self._refusal(f"{hardware.name} on Autopilot", "name a model, such as gpu-l4")


def _reservation_labels(reservation: str) -> dict[str, str]:
    """Return the labels that GKE gives the reservation's nodes."""
    match = RESERVATION_PATH.fullmatch(reservation)
    assert match is not None
    parts = {part: value for part, value in match.groupdict().items() if value}
    return {f"cloud.google.com/reservation-{part}": value for part, value in parts.items()}
