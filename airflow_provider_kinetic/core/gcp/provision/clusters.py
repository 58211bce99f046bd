"""Reads and changes a GKE cluster and its node pools."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from google.api_core.exceptions import BadRequest, Conflict, NotFound
from google.cloud.container_v1 import Cluster, ClusterManagerClient, NodePool, Operation

from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.gcp.clients import ONE_TRY, connect
from airflow_provider_kinetic.core.gcp.errors import api_errors, out_of_quota
from airflow_provider_kinetic.core.gcp.provision import zones
from airflow_provider_kinetic.core.gcp.provision.plan import BUSY_TIMEOUT, Busy, Step, wait_until
from airflow_provider_kinetic.core.gcp.provision.pools import PoolRequest
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.contract.retry import LogFn, Unavailable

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

    def describing(self) -> AbstractContextManager[None]:
        """Return a context manager that translates the errors of reading the cluster."""
        return api_errors(f"describe {self.name}", "roles/container.clusterViewer")

    def cluster(self) -> Cluster | None:
        with self.describing(), suppress(NotFound):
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
        return zones.choose(request, cluster.locations, str(self.site.project), self._credentials)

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
