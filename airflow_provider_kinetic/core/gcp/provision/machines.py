"""Maps accelerators to Compute Engine machine types, and pools and nodes to accelerators."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.core.config.accelerators import Accelerator

SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]

# Machine types by accelerator label. Each is a dict by chips per node, or a template in which {}
# stands for that count.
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
    """Return the Compute Engine machine type of one host of the accelerator."""
    if hardware.name == "tpu-v3-4":
        return "ct3-hightpu-4t"
    machines, chips = _MACHINES[hardware.label], hardware.chips_per_host
    return machines.format(chips) if isinstance(machines, str) else machines[chips]


def pool_accelerator(pool: Any) -> Accelerator | None:
    """Return the accelerator of a GKE ``NodePool``, or None if it has no known one."""
    if gpus := pool.config.accelerators:
        return _find_accelerator(gpus[0].accelerator_type, gpus[0].accelerator_count, "")
    for hardware in _all_accelerators():
        if hardware.kind == "tpu" and machine_type(hardware) == pool.config.machine_type:
            topology = pool.placement_policy.tpu_topology
            # A single-host pool need not state its topology.
            if topology == hardware.topology or (topology == "" and hardware.hosts == 1):
                return hardware
    return None


def node_accelerator(labels: Mapping[str, str], capacity: Mapping[str, str]) -> Accelerator | None:
    """Return a node's accelerator from its labels and capacity, or None if it has no known one."""
    for kind, key in accelerators.MODEL_LABELS.items():
        if label := labels.get(key):
            chips = int(capacity.get(accelerators.RESOURCES[kind], "0"))
            return _find_accelerator(label, chips, labels.get(accelerators.TOPOLOGY_LABEL, ""))
    return None


def can_run(node: Accelerator, wanted: Accelerator) -> bool:
    """Return whether a node can run a job that asks for ``wanted``.

    A job may use some of a node's GPUs, but must use all of its TPU chips.
    """
    enough = node.chips_per_host >= wanted.chips_per_host
    same = node.chips_per_host == wanted.chips_per_host
    fits = enough if wanted.kind == "gpu" else same
    return fits and (node.label, node.topology) == (wanted.label, wanted.topology)


def _find_accelerator(label: str, chips: int, topology: str) -> Accelerator | None:
    for canonical, aliases in accelerators.LABEL_ALIASES.items():
        if label in aliases:
            label = canonical
    for hardware in _all_accelerators():
        if (hardware.label, hardware.chips_per_host, hardware.topology) == (label, chips, topology):
            return hardware
    return None


def _all_accelerators() -> list[Accelerator]:
    """Return every named GPU and TPU, including the TPU shapes with a non-default host count."""
    other_hosts = [accelerators.parse("v5litepod-8", hosts=2), accelerators.parse("v6e-8", hosts=1)]
    return [*map(accelerators.parse, accelerators.names()[1:]), *other_hosts]
