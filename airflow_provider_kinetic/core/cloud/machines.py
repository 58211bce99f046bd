"""The node pool that runs an accelerator."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from airflow_provider_kinetic.core import accelerators
from airflow_provider_kinetic.core.accelerators import Accelerator
from airflow_provider_kinetic.exceptions import ConfigurationError

DEFAULT_MAX_NODES = 4
SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_NOT_ON_DEMAND = r"a3-highgpu-[124]g|a3-ultragpu|a4-"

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


def node_pool(
    name: str, hardware: Accelerator, min_nodes: int, max_nodes: int | None, reservation: str | None
) -> dict[str, Any]:
    """Return the fields of GKE's ``NodePool``, which need no cluster to be checked."""
    is_slice = hardware.kind == "tpu" and hardware.hosts > 1
    if max_nodes is None:
        max_nodes = (
            hardware.hosts if is_slice else max(DEFAULT_MAX_NODES, min_nodes, hardware.hosts)
        )
    if hardware.kind == "cpu":
        problem = "cpu jobs run on the cluster's own nodes; name a GPU or a TPU"
    elif hardware.spot and reservation:
        problem = "spot and a reservation are different sources of capacity; keep one of them"
    elif not 0 <= min_nodes <= max_nodes or not max_nodes:
        problem = f"it cannot have from {min_nodes} to {max_nodes} nodes; correct the counts"
    elif is_slice and (min_nodes not in (0, hardware.hosts) or max_nodes != hardware.hosts):
        problem = (
            f"a slice has all {hardware.hosts} of its nodes or none; give 0 or {hardware.hosts}"
        )
    elif not (hardware.spot or reservation) and re.match(_NOT_ON_DEMAND, machine_type(hardware)):
        problem = "Google does not sell it on demand; use spot or a reservation"
    elif is_slice and hardware.label == "tpu7x":
        problem = "such a slice needs a workload policy; make it with gcloud"
    else:
        return _fields(name, hardware, min_nodes, max_nodes, reservation, is_slice)
    raise ConfigurationError(f"No pool can be made for {hardware.name}: {problem}.")


def _fields(
    name: str, hardware: Accelerator, least: int, most: int, reservation: str | None, is_slice: bool
) -> dict[str, Any]:
    config: dict[str, Any] = {
        "machine_type": machine_type(hardware),
        "spot": hardware.spot,
        "oauth_scopes": SCOPES,
    }
    if hardware.kind == "gpu":
        driver = {"gpu_driver_installation_config": {"gpu_driver_version": "LATEST"}}
        count = {"accelerator_count": hardware.chips_per_host, "accelerator_type": hardware.label}
        config["accelerators"] = [count | driver]
    if reservation:
        config["reservation_affinity"] = {
            "consume_reservation_type": "SPECIFIC_RESERVATION",
            "key": "compute.googleapis.com/reservation-name",
            "values": [reservation],
        }
    pool = {
        "name": name,
        "config": config,
        "initial_node_count": least,
        "autoscaling": {"enabled": True, "min_node_count": least, "max_node_count": most},
    }
    if is_slice:
        pool["placement_policy"] = {"type_": "COMPACT", "tpu_topology": hardware.topology}
    return pool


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
    shape = label, chips, topology
    return next((h for h in _all() if (h.label, h.chips_per_host, h.topology) == shape), None)


def _all() -> list[Accelerator]:
    unusual = [accelerators.parse("v5litepod-8", hosts=2), accelerators.parse("v6e-8", hosts=1)]
    return [*map(accelerators.parse, accelerators.names()[1:]), *unusual]
