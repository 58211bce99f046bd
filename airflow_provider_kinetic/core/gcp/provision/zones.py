"""Finding a zone that has an accelerator. In one region, each TPU may be in a different one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow_provider_kinetic.core.config import gcp_names
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.gcp.clients import api_errors, discover, execute
from airflow_provider_kinetic.core.gcp.provision import machines
from airflow_provider_kinetic.core.gcp.provision.pools import PoolRequest
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied


def choose(
    request: PoolRequest, cluster_zones: Sequence[str], project: str, credentials: Any
) -> str:
    """Return the zone asked for, or one of the cluster's, or else another of its region."""
    region = gcp_names.region(cluster_zones[0])
    if request.node_zone:
        if request.node_zone.rpartition("-")[0] != region:
            raise ConfigurationError(
                f"The nodes' zone cannot be {request.node_zone!r}; give a zone of the cluster's "
                f"region, such as {cluster_zones[0]}."
            )
        return request.node_zone
    try:
        offering = _zones_with(request.hardware, project, credentials)
    except AccessDenied:  # Making a pool needs no such right, and GKE says so if the zone is wrong.
        return cluster_zones[0]
    if not offering:  # A project may be allowed a machine type that is not listed.
        return cluster_zones[0]
    nearby = sorted(zone for zone in offering if gcp_names.region(zone) == region)
    for zone in (*cluster_zones, *nearby):
        if zone in offering:
            return zone
    raise ConfigurationError(
        f"No zone of {region} has {request.hardware.name}; make the cluster in the region of one "
        f"that does: {', '.join(sorted(offering))}."
    )


def _zones_with(hardware: Accelerator, project: str, credentials: Any) -> set[str]:
    compute = discover("compute", "v1", credentials)
    zones = _zones_listing(compute.machineTypes(), project, machines.machine_type(hardware))
    if hardware.kind == "gpu":  # Some are attached to a machine type that every zone has.
        zones &= _zones_listing(compute.acceleratorTypes(), project, hardware.label)
    return zones


def _zones_listing(collection: Any, project: str, name: str) -> set[str]:
    zones = set()
    request = collection.aggregatedList(project=project, filter=f'name = "{name}"')
    while request is not None:
        with api_errors(f"list the zones that have {name}", "roles/compute.viewer"):
            page = execute(request)
        for scope, found in page.get("items", {}).items():
            if found.keys() - {"warning"}:
                zones.add(scope.removeprefix("zones/"))
        request = collection.aggregatedList_next(request, page)
    return zones
