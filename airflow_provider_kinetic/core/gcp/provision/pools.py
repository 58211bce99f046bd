"""GKE's node pools: the machine type for each accelerator, and a checked request for a pool."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.exceptions import ConfigurationError

DEFAULT_MAX_NODES = 4
# Boot disk size, of which a job can use about 160 GiB. GKE's default of 100 GB leaves 43 GiB, less
# than a large model's weights.
_DEFAULT_DISK_GB = 300
_DISK_SIZES = range(50, 65537)
# Machine types that Google sells only as spot, flex-start or reserved capacity.
_NOT_ON_DEMAND = r"a3-highgpu-[124]g|a3-ultragpu|a4-"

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


def is_sold_on_demand(hardware: Accelerator) -> bool:
    return not re.match(_NOT_ON_DEMAND, machine_type(hardware))


@dataclass(frozen=True, kw_only=True)
class PoolRequest:
    """The settings of a node pool to create. They are validated without contacting a cluster."""

    name: str
    hardware: Accelerator
    min_nodes: int = 0
    max_nodes: int | None = None
    reservation: str | None = None
    flex_start: bool = False
    disk_size: int | None = None
    node_zone: str | None = None
    labels: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise ConfigurationError(f"No pool can be made for {self.hardware.name}: {problem}.")

    @property
    def disk_gb(self) -> int:
        return self.disk_size or _DEFAULT_DISK_GB

    @property
    def is_slice(self) -> bool:
        """Whether the pool is a multi-host TPU slice."""
        return self.hardware.kind == "tpu" and self.hardware.hosts > 1

    @property
    def effective_max_nodes(self) -> int:
        """The pool's maximum size: ``max_nodes``, or its default for this accelerator."""
        if self.max_nodes is not None:
            return self.max_nodes
        if self.is_slice:
            return self.hardware.hosts
        return max(DEFAULT_MAX_NODES, self.min_nodes, self.hardware.hosts)

    def fields(self) -> dict[str, Any]:
        """Return the fields of GKE's ``NodePool``, except for its zone and service account."""
        pool = {"name": self.name, "config": self._config(), "initial_node_count": self.min_nodes}
        limits = {"min_node_count": self.min_nodes, "max_node_count": self.effective_max_nodes}
        if self.flex_start:
            pool["autoscaling"] = {"enabled": True, **limits, "location_policy": "ANY"}
            pool["management"] = {"auto_repair": False, "auto_upgrade": True}
        elif not (self.is_slice and self.min_nodes):  # A slice scales only from zero.
            pool["autoscaling"] = {"enabled": True, **limits}
        if self.is_slice:
            pool["placement_policy"] = {"type_": "COMPACT", "tpu_topology": self.hardware.topology}
        return pool

    def _config(self) -> dict[str, Any]:
        hardware = self.hardware
        config: dict[str, Any] = {
            "machine_type": machine_type(hardware),
            "disk_size_gb": self.disk_gb,
            "spot": hardware.spot,
            "oauth_scopes": SCOPES,
            "labels": self.labels,
        }
        if hardware.kind == "gpu":
            driver = {"gpu_driver_installation_config": {"gpu_driver_version": "LATEST"}}
            count = hardware.chips_per_host
            gpus = {"accelerator_count": count, "accelerator_type": hardware.label}
            config["accelerators"] = [gpus | driver]
        if self.reservation:
            config["reservation_affinity"] = {
                "consume_reservation_type": "SPECIFIC_RESERVATION",
                "key": "compute.googleapis.com/reservation-name",
                "values": [self.reservation],
            }
        if self.flex_start:
            config["flex_start"] = True
            config["reservation_affinity"] = {"consume_reservation_type": "NO_RESERVATION"}
        return config

    def _problem(self) -> str | None:
        """Return why the request is invalid, or None if it is valid."""
        hardware, hosts = self.hardware, self.hardware.hosts
        least, most = self.min_nodes, self.effective_max_nodes
        capacity_options = {
            "spot": hardware.spot,
            "a reservation": self.reservation,
            "flex-start": self.flex_start,
        }
        sources = [name for name, value in capacity_options.items() if value]
        if hardware.kind == "cpu":
            return "cpu jobs run on the cluster's own nodes; name a GPU or a TPU"
        if not machine_type(hardware):
            return "Google has no such machine; see: airflow kinetic accelerators"
        if len(sources) > 1:
            return f"{' and '.join(sources)} are different sources of capacity; keep one of them"
        if not 0 <= least <= most or not most:
            return f"it cannot have from {least} to {most} nodes; correct the counts"
        if self.is_slice and (least not in (0, hosts) or most != hosts):
            return f"a slice has all {hosts} of its nodes or none; give 0 or {hosts}"
        if self.flex_start and least:
            return "flex-start keeps no idle nodes; leave out the minimum"
        if self.disk_size is not None and self.disk_size not in _DISK_SIZES:
            return f"give the disk's size in GB, from {_DISK_SIZES[0]} to {_DISK_SIZES[-1]}"
        if not sources and not is_sold_on_demand(hardware):
            return "Google does not sell it on demand; use spot, flex-start or a reservation"
        if self.is_slice and hardware.label == "tpu7x":
            return "such a slice needs a workload policy; make it with gcloud"
        return None
