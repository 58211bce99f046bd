"""The plans of ``init`` and ``down``."""

from __future__ import annotations

import functools
from http import HTTPStatus
from typing import Any

from google.cloud.container_v1 import Cluster

from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.backends.kubernetes.api import Api, ApiError
from airflow_provider_kinetic.core.config import gcp_names
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.gcp import gke_endpoint as endpoints
from airflow_provider_kinetic.core.gcp.provision.clusters import Gke
from airflow_provider_kinetic.core.gcp.provision.grants import Grant
from airflow_provider_kinetic.core.gcp.provision.machines import SCOPES
from airflow_provider_kinetic.core.gcp.provision.plan import (
    MADE_BY_INIT,
    Step,
    is_made_by_init,
    wait_until,
)
from airflow_provider_kinetic.core.gcp.provision.project import (
    IMAGE_DAYS,
    KEPT_DAYS,
    KEPT_IMAGES,
    Project,
)
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import LogFn

# A service account's id has 30 characters, and holds the cluster's name.
MAX_CLUSTER_NAME = 20
SYSTEM_MACHINE = "e2-standard-4"
_PURPOSES = ("nodes", "builds")
_FUSE = {"gcs_fuse_csi_driver_config": {"enabled": True}}


class Setup:
    def __init__(self, site: Site, pods_account: str, credentials: Any) -> None:
        self._site = site
        self._gke = Gke(site, credentials)
        self._project = Project(site, credentials)
        self._kubernetes = Api(site.namespace, lambda: endpoints.endpoint(site, credentials))
        self._pods_account = pods_account
        self._identity_pool = f"{site.project}.svc.id.goog"
        self._nodes, self._builds = (f"serviceAccount:{self._project.email(p)}" for p in _PURPOSES)

    def init(self) -> list[Step]:
        project, steps = self._project, []
        if len(self._site.cluster or "") > MAX_CLUSTER_NAME:
            raise ConfigurationError(
                f"Give the cluster a name of at most {MAX_CLUSTER_NAME} characters."
            )
        number, disabled = project.services()
        if disabled:
            steps.append(
                Step(
                    f"Enable the APIs {', '.join(disabled)}",
                    functools.partial(project.enable, disabled),
                    enables_apis=True,
                )
            )
        for purpose in _PURPOSES:
            if "iam" in disabled or project.account(purpose) is None:
                create = functools.partial(project.create_account, purpose)
                steps.append(Step(f"Create the service account {project.email(purpose)}", create))
        if not (has_bucket := project.has_bucket() is not None):
            rule = f"it deletes everything, outputs too, after {KEPT_DAYS} days"
            steps.append(
                Step(f"Create the bucket gs://{project.bucket}: {rule}", project.create_bucket)
            )
        has_repository = "artifactregistry" not in disabled and project.has_repository() is not None
        if not has_repository:
            rule = f"it deletes an image after {IMAGE_DAYS} days, but for the last {KEPT_IMAGES}"
            description = f"Create the image repository {project.repository}: {rule}"
            steps.append(Step(description, project.create_repository))

        own_secrets = f'resource.name.startsWith("projects/{number}/secrets/kinetic-build-")'
        steps += project.own_policy.granting(
            [
                Grant("roles/container.defaultNodeServiceAccount", self._nodes),
                Grant("roles/logging.logWriter", self._builds),
                Grant("roles/secretmanager.secretAccessor", self._builds, own_secrets),
            ],
            exists="cloudresourcemanager" not in disabled,
        )
        cluster = None if "container" in disabled else self._gke.cluster()
        accounts = (
            {pool.config.service_account for pool in cluster.node_pools} if cluster else set()
        )
        nodes = {self._nodes, *(f"serviceAccount:{email}" for email in accounts if "@" in email)}
        pulls = [Grant("roles/artifactregistry.reader", member) for member in sorted(nodes)]
        pushes = Grant("roles/artifactregistry.writer", self._builds)
        steps += project.repository_policy.granting([*pulls, pushes], exists=has_repository)

        steps += self._cluster_steps(cluster)
        # After the cluster, with which the pool of identities comes to be.
        pods = (
            f"principal://iam.googleapis.com/projects/{number}/locations/global/workloadIdentityPools/"
            f"{self._identity_pool}/subject/ns/{self._site.namespace}/sa/{self._pods_account}"
        )
        users = [
            Grant("roles/storage.objectUser", pods),
            # Orbax reads the bucket's own metadata.
            Grant("roles/storage.legacyBucketReader", pods),
            Grant("roles/storage.admin", self._builds),
        ]
        steps += project.bucket_policy.granting(users, exists=has_bucket)
        if not _is_up(cluster) or self._in_cluster("GET", self._account_path) is None:
            where = f"{self._pods_account} in the namespace {self._site.namespace}"
            steps.append(Step(f"Create the pods' account {where}", self._create_pods_account))
        return steps

    def down(self) -> list[Step]:
        gke, project, steps = self._gke, self._project, []
        _, disabled = project.services()
        cluster = None if "container" in disabled else gke.cluster()
        if cluster and is_made_by_init(cluster.resource_labels):
            steps.append(self._cluster_removal("its pools and running jobs go with it"))
        elif _is_up(cluster) and self._made_pods_account():
            delete_account = functools.partial(self._in_cluster, "DELETE", self._account_path)
            description = f"Delete the pods' account {self._pods_account}"
            steps.append(Step(description, lambda _: delete_account()))

        if "container" not in disabled and (zones := gke.namesakes()):
            if not steps:
                raise ConfigurationError(
                    f"The bucket, repository and accounts of {self._site.cluster} serve the "
                    f"cluster in {zones[0]}, so they are kept; give --zone {zones[0]} to remove it."
                )
            return steps
        purposes = [p for p in _PURPOSES if "iam" not in disabled and project.account(p)]
        members = [f"serviceAccount:{project.email(purpose)}" for purpose in purposes]
        bucket = project.has_bucket()
        if bucket and project.bucket == gcp_names.bucket(self._site.project, self._site.cluster):
            warning = "EVERY JOB'S OUTPUTS, such as trained weights, ARE DELETED WITH IT"
            steps.append(
                Step(f"Delete the bucket gs://{project.bucket}: {warning}", project.delete_bucket)
            )
        elif bucket is not None:
            steps += project.bucket_policy.revoking(members)
        if repository := None if "artifactregistry" in disabled else project.has_repository():
            steps.append(
                Step(f"Delete the image repository {project.repository}", project.delete_repository)
            )
        elif repository is not None:
            steps += project.repository_policy.revoking(members)
        steps += project.own_policy.revoking(members) if members else []
        for purpose in purposes:
            delete = functools.partial(project.delete_account, purpose)
            steps.append(Step(f"Delete the service account {project.email(purpose)}", delete))
        return steps

    def _cluster_steps(self, cluster: Cluster | None) -> list[Step]:
        gke = self._gke
        if cluster is None:
            return [self._cluster_creation()]
        is_broken = cluster.status == Cluster.Status.ERROR and is_made_by_init(
            cluster.resource_labels
        )
        if is_broken or cluster.status == Cluster.Status.STOPPING:
            return [self._cluster_removal("it is unusable"), self._cluster_creation()]
        steps = []
        if cluster.status == Cluster.Status.PROVISIONING:
            steps.append(
                Step("Wait for the cluster", lambda log: wait_until(self._is_provisioned, log))
            )
        changes: dict[str, dict[str, Any]] = {}
        if not cluster.workload_identity_config.workload_pool:
            changes["Enable Workload Identity: only pools made from now on will use it"] = {
                "desired_workload_identity_config": {"workload_pool": self._identity_pool}
            }
        if not cluster.addons_config.gcs_fuse_csi_driver_config.enabled:
            changes["Enable the Cloud Storage FUSE driver"] = {"desired_addons_config": _FUSE}
        for description, update in changes.items():
            begin = functools.partial(gke.begin, "update_cluster", name=gke.name, update=update)
            steps.append(gke.step(description, begin))
        return steps

    def _is_provisioned(self) -> bool:
        return self._gke.existing_cluster().status != Cluster.Status.PROVISIONING

    def _cluster_creation(self) -> Step:
        gke = self._gke
        nodes = {
            "machine_type": SYSTEM_MACHINE,
            "service_account": self._project.email("nodes"),
            "oauth_scopes": SCOPES,
        }
        cluster = Cluster(
            name=self._site.cluster,
            resource_labels=MADE_BY_INIT,
            node_pools=[{"name": "default-pool", "initial_node_count": 1, "config": nodes}],
            workload_identity_config={"workload_pool": self._identity_pool},
            addons_config=_FUSE,
            autoscaling={"autoscaling_profile": "OPTIMIZE_UTILIZATION"},
        )
        cost = f"it and its {SYSTEM_MACHINE} node cost money until `down`"
        begin = functools.partial(gke.begin, "create_cluster", parent=gke.location, cluster=cluster)
        return gke.step(f"Create the cluster {gke.name}: {cost}", begin)

    def _cluster_removal(self, why: str) -> Step:
        if self._gke.existing_cluster().status == Cluster.Status.STOPPING:
            is_gone = functools.partial(wait_until, lambda: self._gke.cluster() is None)
            return Step("Wait until the cluster is gone", is_gone)
        begin = functools.partial(self._gke.begin, "delete_cluster", name=self._gke.name)
        return self._gke.step(f"Delete the cluster {self._gke.name}: {why}", begin)

    @property
    def _account_path(self) -> str:
        return self._kubernetes.path("serviceaccounts", self._pods_account)

    def _made_pods_account(self) -> bool:
        account = self._in_cluster("GET", self._account_path)
        return bool(account) and is_made_by_init(account["metadata"].get("labels", {}))

    def _create_pods_account(self, _: LogFn) -> None:
        for path, name in (
            ("/api/v1/namespaces", self._site.namespace),
            (self._kubernetes.path("serviceaccounts"), self._pods_account),
        ):
            self._in_cluster("POST", path, {"metadata": {"name": name, "labels": MADE_BY_INIT}})

    def _in_cluster(self, method: str, path: str, body: object = None) -> Any:
        usual = HTTPStatus.CONFLICT if method == "POST" else HTTPStatus.NOT_FOUND
        try:
            return run_blocking(self._kubernetes.call(method, path, body, tolerate=usual))
        except ApiError as error:
            raise ConfigurationError(
                f"The cluster refused ({error}); get roles/container.admin."
            ) from None


def _is_up(cluster: Cluster | None) -> bool:
    return cluster is not None and cluster.status not in (
        Cluster.Status.PROVISIONING,
        Cluster.Status.ERROR,
        Cluster.Status.STOPPING,
    )
