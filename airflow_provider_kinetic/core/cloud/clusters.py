"""A GKE cluster and its node pools."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from google.api_core.exceptions import BadRequest, Conflict, NotFound
from google.cloud.container_v1 import Cluster, ClusterManagerClient, NodePool, Operation

from airflow_provider_kinetic.core.cloud.plan import Step, wait_until
from airflow_provider_kinetic.core.google_apis import ONE_TRY, connect, explained, out_of_quota
from airflow_provider_kinetic.core.profile import Site
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.outages import Say, Unavailable


class Gke:
    def __init__(self, site: Site, credentials: Any) -> None:
        if site.target != "gke":
            raise ConfigurationError(
                f"This needs a connection with the target 'gke', not {site.target!r}; "
                "name another, or make one with: airflow kinetic init"
            )
        self.site = site
        self.location = f"projects/{site.project}/locations/{site.zone}"
        self.name = f"{self.location}/clusters/{site.cluster}"
        self._client = connect(ClusterManagerClient, "container", credentials)

    def describing(self) -> AbstractContextManager[None]:
        return explained(f"describe {self.name}", "roles/container.clusterViewer")

    def cluster(self) -> Cluster | None:
        with self.describing(), suppress(NotFound):
            return self._client.get_cluster(name=self.name, **ONE_TRY)
        return None

    def existing_cluster(self) -> Cluster:
        if (cluster := self.cluster()) is None:
            raise ConfigurationError(
                f"There is no cluster {self.name}; correct the connection's project, zone or "
                "cluster, or make it with: airflow kinetic init"
            )
        return cluster

    def pool(self, name: str) -> NodePool | None:
        return next(
            (pool for pool in self.existing_cluster().node_pools if pool.name == name), None
        )

    def begin(self, method: str, action: str, **request: Any) -> str:
        """Start an operation and return its name, or '' if what it would do has been done."""
        with explained(action, "roles/container.clusterAdmin and roles/iam.serviceAccountUser"):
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
                if "incompatible operation" in error.message:
                    raise Unavailable("The cluster is busy with another change.") from None
                raise ConfigurationError(
                    f"Google could not {action} ({error.message.rstrip('.')}); check that "
                    f"{self.site.zone} offers it."
                ) from None

    def is_done(self, operation: str, action: str) -> bool:
        if not operation:
            return True
        with explained(action, "roles/container.clusterAdmin"):
            found = self._client.get_operation(
                name=f"{self.location}/operations/{operation}", **ONE_TRY
            )
        if found.status != Operation.Status.DONE:
            return False
        if "quota" in (said := found.error.message).lower():
            raise out_of_quota(action, said)
        if said:
            raise KineticError(f"Google could not {action} ({said.rstrip('.')}); run this again.")
        return True

    def step(self, description: str, begin: Callable[[str], str]) -> Step:
        action = description[0].lower() + description[1:].partition(":")[0]

        def apply(say: Say) -> None:
            wait_until(functools.partial(self.is_done, begin(action), action), say)

        return Step(description, apply)

    def begin_pool(self, fields: dict[str, Any], action: str) -> str:
        cluster, pool = self.existing_cluster(), NodePool(fields)
        for twin in (other for other in cluster.node_pools if other.name == pool.name):
            if twin.status == NodePool.Status.STOPPING:
                raise Unavailable(f"The pool {pool.name} is still being deleted.")
            if _kind(twin) != _kind(pool):
                raise ConfigurationError(
                    f"The pool {pool.name} exists with other nodes; a DAG run can have one pool "
                    "for each accelerator."
                )
        accounts = (other.config.service_account for other in cluster.node_pools)
        pool.config.service_account = next(accounts, "")  # As the cluster's own nodes.
        pool.locations = cluster.locations[:1]  # Or a regional cluster would have it in each zone.
        return self.begin("create_node_pool", action, parent=self.name, node_pool=pool)

    def begin_pool_removal(self, name: str, action: str) -> str:
        return self.begin("delete_node_pool", action, name=f"{self.name}/nodePools/{name}")

    def pool_removal(self, name: str, why: str) -> Step:
        return self.step(
            f"Delete the pool {name}: {why}", functools.partial(self.begin_pool_removal, name)
        )

    def broken(self, pool: NodePool | None) -> bool:
        """A pool that could not get its nodes stays, and cannot be made again until it goes."""
        return pool is not None and pool.status == NodePool.Status.ERROR

    def namesakes(self) -> list[str]:
        """Return the other zones with a cluster of this name, which shares its bucket."""
        with explained("list the clusters", "roles/container.clusterViewer"):
            everywhere = f"projects/{self.site.project}/locations/-"
            found = self._client.list_clusters(parent=everywhere, **ONE_TRY).clusters
        return [
            c.location
            for c in found
            if c.name == self.site.cluster and c.location != self.site.zone
        ]

    def is_ready(self, name: str) -> bool:
        pool = self.pool(name)
        if pool is None or self.broken(pool):
            said = " ".join(c.message for c in pool.conditions) if pool else "it is gone"
            raise KineticError(f"The pool {name} is not usable ({said}); run this again.")
        return pool.status != NodePool.Status.PROVISIONING


def _kind(pool: NodePool) -> tuple[object, ...]:
    return pool.config.machine_type, pool.config.spot, list(pool.config.reservation_affinity.values)
