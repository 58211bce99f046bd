"""Reads and changes a GKE cluster and its node pools."""

from __future__ import annotations

import base64
import functools
import re
import ssl
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from google.api_core.exceptions import BadRequest, Conflict, NotFound
from google.auth.transport.requests import Request
from google.cloud.container_v1 import Cluster, ClusterManagerClient, NodePool, Operation

from airflow_provider_kinetic.core.backends.base import Endpoint
from airflow_provider_kinetic.core.config import gcp_names
from airflow_provider_kinetic.core.config.accelerators import Accelerator
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.gcp.clients import ONE_TRY, connect, discover, execute
from airflow_provider_kinetic.core.gcp.errors import api_errors, out_of_quota
from airflow_provider_kinetic.core.gcp.provision import pools
from airflow_provider_kinetic.core.gcp.provision.plan import BUSY_TIMEOUT, Busy, Step, wait_until
from airflow_provider_kinetic.core.gcp.provision.pools import PoolRequest
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, LogFn, Unavailable

_OTHER_OPERATION = re.compile(r"(?i)operation (operation-[\w-]+)")


class Gke:
    """A client for one GKE cluster, its node pools and its long-running operations."""

    def __init__(self, site: Site, credentials: Any) -> None:
        if site.target != "gke":
            raise ConfigurationError(
                f"This needs a connection with the target 'gke', not {site.target!r}; "
                "name another, or make one with: airflow kinetic init"
            )
        self.site = site
        self.location = f"projects/{site.project}/locations/{site.zone}"
        self.name = f"{self.location}/clusters/{site.cluster}"
        self._credentials = credentials
        self._client = connect(ClusterManagerClient, "container", credentials)

    def _describing(self) -> AbstractContextManager[None]:
        """Return a context manager that translates the errors of reading the cluster."""
        return api_errors(f"describe {self.name}", "roles/container.clusterViewer")

    def cluster(self) -> Cluster | None:
        with self._describing(), suppress(NotFound):
            return self._client.get_cluster(name=self.name, **ONE_TRY)
        return None

    def existing_cluster(self) -> Cluster:
        """Return the cluster, or raise ``ConfigurationError`` if it does not exist."""
        if (cluster := self.cluster()) is None:
            raise ConfigurationError(
                f"There is no cluster {self.name}; correct the connection's project, zone or "
                "cluster, or make it with: airflow kinetic init"
            )
        return cluster

    def endpoint(self) -> Endpoint:
        """Return the API server's endpoint: its DNS name if public, or else its IP address."""
        cluster, credentials = self.existing_cluster(), self._credentials

        def authorization() -> str:
            if not credentials.valid:
                with self._describing():
                    credentials.refresh(Request())
            return f"Bearer {credentials.token}"

        is_autopilot = cluster.autopilot.enabled
        build = functools.partial(Endpoint, authorization=authorization, is_autopilot=is_autopilot)
        dns = cluster.control_plane_endpoints_config.dns_endpoint_config
        if dns.allow_external_traffic and dns.endpoint:  # A public CA signs its certificate.
            return build(f"https://{dns.endpoint}", ssl.create_default_context())
        if not cluster.endpoint:
            raise Unavailable(f"The cluster {self.name} has no address yet.")
        authority = base64.b64decode(cluster.master_auth.cluster_ca_certificate).decode()
        tls = ssl.create_default_context(cadata=authority)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return build(f"https://{cluster.endpoint}", tls)

    def pool(self, name: str) -> NodePool | None:
        pools = self.existing_cluster().node_pools
        return next((pool for pool in pools if pool.name == name), None)

    def begin(self, method: str, action: str, **request: Any) -> str:
        """Start an operation and return its name, or '' if there is nothing to do.

        ``method`` names a ``ClusterManagerClient`` method, and ``action`` describes it for error
        messages. Raises ``Busy`` if another operation is in the way.
        """
        with api_errors(action, "roles/container.clusterAdmin and roles/iam.serviceAccountUser"):
            try:
                return str(getattr(self._client, method)(request=request, **ONE_TRY).name)
            except Conflict:
                if method.startswith("create"):
                    return ""
                raise
            except NotFound:
                if method.startswith("delete"):
                    return ""
                raise
            except BadRequest as error:
                if other := _OTHER_OPERATION.search(error.message):
                    raise Busy(other[1]) from None
                if "incompatible operation" in error.message:
                    raise Unavailable("The cluster is busy with another change.") from None
                raise ConfigurationError(
                    f"Google could not {action} ({error.message.rstrip('.')}); check that the "
                    "zone offers it. A pool can be in another zone of the region, with --node-zone."
                ) from None

    def is_done(self, operation: str, action: str) -> bool:
        """Return whether an operation has finished, and raise if it failed."""
        if not operation:
            return True
        current = self._get_operation(operation, action)
        if current.status != Operation.Status.DONE:
            return False
        message = current.error.message
        if "quota" in message.lower():
            raise out_of_quota(action, message)
        failure = f"Google could not {action} ({message.rstrip('.')})"
        if "STOCKOUT" in message:
            advice = "the zone is sold out, so try later, or another zone or source of capacity"
            raise KineticError(f"{failure}; {advice}.")
        if message:
            raise KineticError(f"{failure}; run this again.")
        return True

    def begin_when_free(self, begin: Callable[[], str], log: LogFn) -> str:
        """Call ``begin`` to start an operation, waiting for any operation that blocks it."""
        waited_for = set()
        while True:
            try:
                return begin()
            except Busy as busy:
                if busy.operation in waited_for:  # It has ended, but GKE still reports it.
                    raise
                waited_for.add(busy.operation)
                log(f"{busy} Waiting for it to end.")
                wait_until(functools.partial(self._has_ended, busy.operation), log, BUSY_TIMEOUT)

    def _has_ended(self, operation: str) -> bool:
        status = self._get_operation(operation, "follow an operation").status
        return bool(status == Operation.Status.DONE)

    def _get_operation(self, operation: str, action: str) -> Operation:
        with api_errors(action, "roles/container.clusterAdmin"):
            name = f"{self.location}/operations/{operation}"
            return self._client.get_operation(name=name, **ONE_TRY)

    def step(self, description: str, begin: Callable[[str], str]) -> Step:
        """Return a step that starts an operation and waits for it.

        ``begin`` receives the description up to its first colon, to use in error messages.
        """
        action = description[0].lower() + description[1:].partition(":")[0]

        def apply(log: LogFn) -> None:
            operation = self.begin_when_free(functools.partial(begin, action), log)
            wait_until(functools.partial(self.is_done, operation, action), log)

        return Step(description, apply)

    def zone_for(self, request: PoolRequest) -> str:
        """Return the zone in which to create a pool."""
        cluster = self.existing_cluster()
        if cluster.autopilot.enabled:
            raise ConfigurationError(
                f"{self.name} is an Autopilot cluster, which makes its own nodes; add no pool."
            )
        return _choose_zone(request, cluster.locations, str(self.site.project), self._credentials)

    def begin_pool(self, request: PoolRequest, zone: str, action: str) -> str:
        """Start creating a pool. Return the operation's name, or '' if the pool exists."""
        cluster, pool = self.existing_cluster(), NodePool(request.fields())
        if existing := next((p for p in cluster.node_pools if p.name == pool.name), None):
            if existing.status == NodePool.Status.STOPPING:
                raise Unavailable(f"The pool {pool.name} is still being deleted.")
            if _node_type(existing) != _node_type(pool):
                raise ConfigurationError(
                    f"The pool {pool.name} exists with other nodes; a DAG run can have one pool "
                    "for each accelerator."
                )
        accounts = (other.config.service_account for other in cluster.node_pools)
        pool.config.service_account = next(accounts, "")  # The same as the existing nodes.
        pool.locations = [zone]  # A regional cluster would otherwise use all of its zones.
        return self.begin("create_node_pool", action, parent=self.name, node_pool=pool)

    def begin_pool_removal(self, name: str, action: str) -> str:
        """Start deleting a pool. Return the operation's name, or '' if the pool is gone."""
        return self.begin("delete_node_pool", action, name=f"{self.name}/nodePools/{name}")

    def pool_removal(self, name: str, why: str) -> Step:
        """Return a step that deletes a pool."""
        begin = functools.partial(self.begin_pool_removal, name)
        return self.step(f"Delete the pool {name}: {why}", begin)

    def is_broken(self, pool: NodePool | None) -> bool:
        """Return whether a pool is in the ERROR state.

        A pool that could not get its nodes stays in that state, and must be deleted before it can
        be created again.
        """
        return pool is not None and pool.status == NodePool.Status.ERROR

    def other_zones_with_name(self) -> list[str]:
        """Return the other zones that have a cluster of this name. Such clusters share a bucket."""
        with api_errors("list the clusters", "roles/container.clusterViewer"):
            everywhere = f"projects/{self.site.project}/locations/-"
            clusters = self._client.list_clusters(parent=everywhere, **ONE_TRY).clusters
        locations = [cluster.location for cluster in clusters if cluster.name == self.site.cluster]
        return [location for location in locations if location != self.site.zone]

    def is_ready(self, name: str) -> bool:
        """Return whether a pool has finished provisioning, and raise if it is broken or gone."""
        pool = self.pool(name)
        if pool is None or self.is_broken(pool):
            reason = " ".join(c.message for c in pool.conditions) if pool else "it is gone"
            raise KineticError(f"The pool {name} is not usable ({reason}); run this again.")
        return pool.status != NodePool.Status.PROVISIONING


def _node_type(pool: NodePool) -> tuple[object, ...]:
    """Return a pool's machine type and source of capacity, for comparing pools."""
    config = pool.config
    capacity = config.spot, config.flex_start, list(config.reservation_affinity.values)
    return config.machine_type, *capacity


def _choose_zone(
    request: PoolRequest, cluster_zones: Sequence[str], project: str, credentials: Any
) -> str:
    """Return the requested zone, or else a zone of the region that offers the accelerator.

    The cluster's own zones are preferred. In one region, each TPU may be in a different zone.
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
    zones = _zones_listing(compute.machineTypes(), project, pools.machine_type(hardware))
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
