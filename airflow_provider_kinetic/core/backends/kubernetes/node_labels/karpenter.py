"""The node labels of Karpenter on AWS, which EKS Auto Mode has under another prefix."""

from __future__ import annotations

import re
from typing import ClassVar

from airflow_provider_kinetic.core.backends.kubernetes.node_affinity import Term, none_of
from airflow_provider_kinetic.core.backends.kubernetes.node_labels.base import (
    DO_NOT_DISRUPT,
    NodeLabels,
    NodeRequest,
)
from airflow_provider_kinetic.core.config.options import JobOptions

CAPACITY_TYPE_LABEL = "karpenter.sh/capacity-type"
# The models that EC2 has, each with the labels that tell it from the others, without the prefix.
_MODELS = {
    **{
        model: {"instance-gpu-name": model}
        for model in ("t4", "a10g", "l4", "l40s", "v100", "h100", "h200", "b200")
    },
    "a100": {"instance-gpu-name": "a100", "instance-gpu-memory": "40960"},
    "a100-80gb": {"instance-gpu-name": "a100", "instance-gpu-memory": "81920"},
}
# These machines have a fraction of an L4, and are labelled as if they had a whole one.
_FRACTIONAL_FAMILIES = ("g6f", "gr6f")


class KarpenterLabels(NodeLabels):
    """Karpenter's labels, from which it also decides which machine to launch."""

    spot_labels: ClassVar = {CAPACITY_TYPE_LABEL: "spot"}
    has_nodes_on_demand = True

    def __init__(self, name: str, prefix: str) -> None:
        self.setting = repr(name)
        self._prefix = prefix

    def request(self, options: JobOptions) -> NodeRequest:
        self._refuse_options(options, "flex_start")
        hardware = options.hardware
        if hardware.model and hardware.model not in _MODELS:
            raise self._refusal(hardware.name, f"EC2 has {', '.join(_MODELS)}")
        labels = _MODELS.get(hardware.model, {})
        selector = {f"{self._prefix}/{name}": value for name, value in labels.items()}
        term: Term = []
        if hardware.kind == "gpu" and hardware.model in ("", "l4"):
            term.append(none_of(f"{self._prefix}/instance-family", *_FRACTIONAL_FAMILIES))
        if hardware.spot:
            selector[CAPACITY_TYPE_LABEL] = "spot"
        if reservation := options.reservation:
            if not re.fullmatch(r"cr-[0-9a-f]+", reservation):
                remedy = "give the id of an EC2 capacity reservation, which starts with 'cr-'"
                raise self._refusal(f"reservation={reservation!r}", remedy)
            selector[CAPACITY_TYPE_LABEL] = "reserved"
            selector[f"{self._prefix}/capacity-reservation-id"] = reservation
        return NodeRequest(selector=selector, terms=[term], annotations=DO_NOT_DISRUPT)
