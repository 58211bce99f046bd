"""Chooses a zone for a node pool. Within one region, each TPU type may be in a different zone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow_provider_kinetic.core.config import gcp_names
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.gcp.clients import discover, execute
from airflow_provider_kinetic.core.gcp.errors import api_errors
from airflow_provider_kinetic.core.gcp.provision import machines
from airflow_provider_kinetic.core.gcp.provision.pools import PoolRequest
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied


def choose(
    request: PoolRequest, cluster_zones: Sequence[str], project: str, credentials: Any
) -> str:
    """Return the requested zone, or else a zone of the region that offers the accelerator.

    The cluster's own zones are preferred.
    """
    region = gcp_names.region(cluster_zones[0])
    if request.node_zone:
        if request.node_zone.rpartition("-")[0] != region:
            raise ConfigurationError(
                f"The nodes' zone cannot be {request.node_zone!r}; give a zone of the cluster's "
                f"region, such as {cluster_zones[0]}."
            )
        return request.node_zone
    try:
        available = _zones_with(request.hardware, project, credentials)
    except AccessDenied:  # Listing zones is optional: GKE reports a wrong zone anyway.
        return cluster_zones[0]
    if not available:  # A project may be allowed a machine type that is not listed.
        return cluster_zones[0]
    nearby = sorted(zone for zone in available if gcp_names.region(zone) == region)
    for zone in (*cluster_zones, *nearby):
        if zone in available:
            return zone
    raise ConfigurationError(
        f"No zone of {region} has {request.hardware.name}; make the cluster in the region of one "
        f"that does: {', '.join(sorted(available))}."
    )


def _zones_with(hardware: Accelerator, project: str, credentials: Any) -> set[str]:
    compute = discover("compute", "v1", credentials)
    zones = _zones_listing(compute.machineTypes(), project, machines.machine_type(hardware))
    if hardware.kind == "gpu":  # Some GPUs attach to a machine type that every zone has.
        zones &= _zones_listing(compute.acceleratorTypes(), project, hardware.label)
    return zones


def _zones_listing(collection: Any, project: str, name: str) -> set[str]:
    """Return the zones in which a Compute Engine collection has an item with this name."""
    zones = set()
    request = collection.aggregatedList(project=project, filter=f'name = "{name}"')
    while request is not None:
        with api_errors(f"list the zones that have {name}", "roles/compute.viewer"):
            page = execute(request)
        for scope, listing in page.get("items", {}).items():
            if listing.keys() - {"warning"}:
                zones.add(scope.removeprefix("zones/"))
        request = collection.aggregatedList_next(request, page)
    return zones
