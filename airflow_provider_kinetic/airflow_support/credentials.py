"""Gets credentials from the connections of Airflow's Kubernetes, Google and AWS providers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowNotFoundException

from airflow_provider_kinetic.airflow_support import secrets
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.extras import missing_extra
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.stores.s3.client import S3Access

if TYPE_CHECKING:
    from airflow_provider_kinetic.core.backends.base import Endpoint
    from airflow_provider_kinetic.core.client import Client

# Without this OAuth scope, GKE identifies a service account by its number, not its e-mail address.
EMAIL_SCOPE = "https://www.googleapis.com/auth/userinfo.email"


class ConnectionCredentials:
    """Provides a site's credentials from its Airflow connections."""

    def google(self, site: Site) -> Any:
        """Return Google credentials, or None if the site has no Google connection."""
        if site.gcp_conn_id is None:
            return None
        try:
            from airflow.providers.google.common.hooks.base_google import GoogleBaseHook
        except ImportError:
            raise missing_extra("gke", "A Google connection") from None

        class Hook(GoogleBaseHook):
            @property
            def scopes(self) -> Sequence[str]:
                return list(dict.fromkeys([*super().scopes, EMAIL_SCOPE]))

        try:
            return Hook(gcp_conn_id=site.gcp_conn_id).get_credentials()
        except Exception as error:
            raise _connection_error("gcp_conn_id", site.gcp_conn_id, error) from None

    def s3(self, site: Site) -> S3Access:
        """Return the session and endpoint of the site's AWS connection, if it has one."""
        if site.aws_conn_id is None:
            return S3Access()
        try:
            from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook
        except ImportError:
            raise missing_extra("s3", "An AWS connection") from None
        from botocore.exceptions import BotoCoreError, ClientError

        # For a missing connection, the hook would go on with the environment's credentials.
        if secrets.connection(site.aws_conn_id) is None:
            raise ConfigurationError(
                f"aws_conn_id {site.aws_conn_id!r} names no connection; create it."
            )
        try:
            hook = AwsBaseHook(site.aws_conn_id, client_type="s3")
            settings = hook.conn_config
            return S3Access(
                session=hook.get_session(hook.region_name),
                endpoint_url=settings.get_service_endpoint_url("s3"),
                verify=hook.verify,
                config=settings.botocore_config,
            )
        except (BotoCoreError, ClientError):
            raise  # From assuming a role. The store tells an outage from a refusal.
        except Exception as error:
            raise _connection_error("aws_conn_id", site.aws_conn_id, error) from None

    def cluster(self, site: Site) -> Endpoint:
        """Return the address and credentials of the site's Kubernetes API server."""
        if site.target == "gke":
            credentials = self.google(site)
            from airflow_provider_kinetic.core.gcp.provision.clusters import Gke

            return Gke(site, credentials).endpoint()

        from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
        from kubernetes.client import Configuration
        from kubernetes.config import load_incluster_config

        from airflow_provider_kinetic.core.backends.kubernetes.api import endpoint_from

        # A separate configuration, as all triggers in a triggerer share the default one.
        configuration = Configuration()
        try:
            hook = KubernetesHook(
                kubernetes_conn_id=site.kubernetes_conn_id, client_configuration=configuration
            )
            if hook.is_in_cluster:  # The hook loads in-cluster settings only into the default.
                load_incluster_config(client_configuration=configuration)
            return endpoint_from(hook.api_client.configuration)
        except Exception as error:
            raise _connection_error("kubernetes_conn_id", site.kubernetes_conn_id, error) from None


def _connection_error(field: str, conn_id: str | None, error: Exception) -> ConfigurationError:
    """Return the error to raise when the connection named by ``field`` gives no credentials."""
    if conn_id is None:
        return ConfigurationError(
            f"Airflow is not in a cluster and has no usable KUBECONFIG ({error}); set {field}."
        )
    if isinstance(error, AirflowNotFoundException):
        missing = ConfigurationError(f"{field} {conn_id!r} names no connection; create it.")
        missing.retryable = True  # Airflow raises the same exception when its API is down.
        return missing
    # A YAML parser's message would quote the credentials.
    detail = type(error).__name__ if "yaml" in type(error).__module__ else str(error)[:200]
    return ConfigurationError(f"The connection {conn_id!r} cannot be used ({detail}); correct it.")


def connect(site: Site) -> Client:
    """Return a client for a site that takes its credentials from Airflow's connections."""
    # Imported here, so that an Airflow process that has no jobs does not load the core.
    from airflow_provider_kinetic.core.client import Client

    return Client.connect(site, ConnectionCredentials())


# For the API server and the sweeper, which ask again and again.
cached_client = functools.lru_cache(32)(connect)
