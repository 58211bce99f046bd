"""The node labels of NVIDIA's GPU feature discovery, on any cluster."""

from __future__ import annotations

from typing import ClassVar

from airflow_provider_kinetic.core.backends.kubernetes.node_affinity import Term, one_of
from airflow_provider_kinetic.core.backends.kubernetes.node_labels.base import (
    NodeLabels,
    NodeRequest,
)
from airflow_provider_kinetic.core.backends.kubernetes.node_labels.karpenter import (
    CAPACITY_TYPE_LABEL,
)
from airflow_provider_kinetic.core.config.options import JobOptions

_PRODUCT_LABEL = "nvidia.com/gpu.product"
# The driver's names for each model. A shared or partitioned GPU has a suffix, and so is left out.
_PRODUCTS = {
    "t4": ("Tesla-T4", "NVIDIA-T4"),
    "v100": (
        *("Tesla-V100-SXM2-16GB", "Tesla-V100-SXM2-32GB", "Tesla-V100-SXM3-32GB"),
        *("Tesla-V100-PCIE-16GB", "Tesla-V100-PCIE-32GB", "Tesla-V100S-PCIE-32GB"),
    ),
    "a10": ("NVIDIA-A10",),
    "a10g": ("NVIDIA-A10G",),
    "a40": ("NVIDIA-A40",),
    "l4": ("NVIDIA-L4",),
    "l40": ("NVIDIA-L40",),
    "l40s": ("NVIDIA-L40S",),
    # Older drivers leave out the maker's name.
    "a100": ("NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-PCIE-40GB", "A100-SXM4-40GB", "A100-PCIE-40GB"),
    "a100-80gb": ("NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-80GB-PCIe", "A100-SXM4-80GB"),
    "h100": ("NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe", "NVIDIA-H100-NVL", "NVIDIA-H100"),
    "h200": ("NVIDIA-H200", "NVIDIA-H200-NVL"),
    "b200": ("NVIDIA-B200",),
}


class NvidiaLabels(NodeLabels):
    """NVIDIA's labels for the model, with any cloud's label for spot nodes."""

    setting = "'nvidia'"
    spot_labels: ClassVar = {
        "eks.amazonaws.com/capacityType": "SPOT",
        "kubernetes.azure.com/scalesetpriority": "spot",
        "cloud.google.com/gke-spot": "true",
        CAPACITY_TYPE_LABEL: "spot",
    }

    def request(self, options: JobOptions) -> NodeRequest:
        self._refuse_options(options, "flex_start", "reservation")
        hardware = options.hardware
        model: Term = []
        if hardware.model:
            if hardware.model not in _PRODUCTS:
                raise self._refusal(hardware.name, f"its labels tell apart {', '.join(_PRODUCTS)}")
            model.append(one_of(_PRODUCT_LABEL, *_PRODUCTS[hardware.model]))
        if not hardware.spot:
            return NodeRequest(terms=[model])
        terms = [[*model, one_of(label, value)] for label, value in self.spot_labels.items()]
        # A cloud that taints its spot nodes does so with the label's key.
        return NodeRequest(terms=terms, taints=list(self.spot_labels))
