"""The machine type that has an accelerator, and the accelerator that a pool or a node has."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.core.config.accelerators import Accelerator

SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]

# By the nodes' label, with the chips of one node in the place of {}.
_MACHINES: dict[str, str | dict[int, str]] = {
    "nvidia-tesla-t4": {1: "n1-standard-4", 2: "n1-standard-8", 4: "n1-standard-16"},
    "nvidia-tesla-v100": {count: f"n1-standard-{8 * count}" for count in (1, 2, 4, 8)},
    "nvidia-l4": {
        1: "g2-standard-8",
        2: "g2-standard-24",
        4: "g2-standard-48",
        8: "g2-standard-96",
    },
    "nvidia-tesla-a100": {n: f"a2-highgpu-{n}g" for n in (1, 2, 4, 8)} | {16: "a2-megagpu-16g"},
    "nvidia-a100-80gb": "a2-ultragpu-{}g",
    "nvidia-h100-80gb": "a3-highgpu-{}g",
    "nvidia-h100-mega-80gb": "a3-megagpu-{}g",
    "nvidia-h200-141gb": "a3-ultragpu-{}g",
    "nvidia-b200": "a4-highgpu-{}g",
    "tpu-v3-podslice": "ct3p-hightpu-{}t",
    "tpu-v4-podslice": "ct4p-hightpu-{}t",
    "tpu-v5-lite-podslice": "ct5lp-hightpu-{}t",
    "tpu-v5p-slice": "ct5p-hightpu-{}t",
    "tpu-v6e-slice": "ct6e-standard-{}t",
    "tpu7x": "tpu7x-standard-{}t",
}


def machine_type(hardware: Accelerator) -> str:
    if hardware.name == "tpu-v3-4":
        return "ct3-hightpu-4t"
    known, chips = _MACHINES[hardware.label], hardware.chips_per_host
    return known.format(chips) if isinstance(known, str) else known[chips]


def of_pool(pool: Any) -> Accelerator | None:
    for gpu in pool.config.accelerators:
        return _known(gpu.accelerator_type, gpu.accelerator_count, "")
    return next(
        (
            hardware
            for hardware in _all()
            if hardware.kind == "tpu" and machine_type(hardware) == pool.config.machine_type
            if pool.placement_policy.tpu_topology
            in (hardware.topology, "" if hardware.hosts == 1 else None)
        ),
        None,
    )


def of_node(labels: Mapping[str, str], capacity: Mapping[str, str]) -> Accelerator | None:
    for kind, key in accelerators.MODEL_LABELS.items():
        if label := labels.get(key):
            chips = int(capacity.get(accelerators.RESOURCES[kind], "0"))
            return _known(label, chips, labels.get(accelerators.TOPOLOGY_LABEL, ""))
    return None


def serves(node: Accelerator, wanted: Accelerator) -> bool:
    """A job may take some of a node's GPUs, and only all of its TPU chips."""
    enough = node.chips_per_host >= wanted.chips_per_host
    same = node.chips_per_host == wanted.chips_per_host
    fits = enough if wanted.kind == "gpu" else same
    return fits and (node.label, node.topology) == (wanted.label, wanted.topology)


def _known(label: str, chips: int, topology: str) -> Accelerator | None:
    label = next(
        (own for own, others in accelerators.OTHER_LABELS.items() if label in others), label
    )
    shape = label, chips, topology
    return next((h for h in _all() if (h.label, h.chips_per_host, h.topology) == shape), None)


def _all() -> list[Accelerator]:
    unusual = [accelerators.parse("v5litepod-8", hosts=2), accelerators.parse("v6e-8", hosts=1)]
    return [*map(accelerators.parse, accelerators.names()[1:]), *unusual]
