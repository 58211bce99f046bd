"""Maps accelerators to Compute Engine machine types, and pools to accelerators."""

from __future__ import annotations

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
    "nvidia-h200-141gb": {8: "a3-ultragpu-8g"},
    "nvidia-b200": {8: "a4-highgpu-8g"},
    "tpu-v3-podslice": "ct3p-hightpu-{}t",
    "tpu-v4-podslice": "ct4p-hightpu-{}t",
    "tpu-v5-lite-podslice": "ct5lp-hightpu-{}t",
    "tpu-v5p-slice": "ct5p-hightpu-{}t",
    "tpu-v6e-slice": "ct6e-standard-{}t",
    "tpu7x": "tpu7x-standard-{}t",
}


def machine_type(hardware: Accelerator) -> str:
    """Return the Compute Engine machine type of one host, or '' if Google has none."""
    if hardware.name == "tpu-v3-4":
        return "ct3-hightpu-4t"
    machines, chips = _MACHINES.get(hardware.label, {}), hardware.chips_per_host
    return machines.format(chips) if isinstance(machines, str) else machines.get(chips, "")


def pool_accelerator(pool: Any) -> Accelerator | None:
    """Return the accelerator of a GKE ``NodePool``, or None if it has no known one."""
    gpus = [(each.accelerator_type, each.accelerator_count) for each in pool.config.accelerators]
    for hardware in accelerators.all_shapes():
        if gpus[:1] == [(hardware.label, hardware.chips_per_host)]:
            return hardware
        if hardware.kind == "tpu" and machine_type(hardware) == pool.config.machine_type:
            topology = pool.placement_policy.tpu_topology
            # A single-host pool need not state its topology.
            if topology == hardware.topology or (topology == "" and hardware.hosts == 1):
                return hardware
    return None
