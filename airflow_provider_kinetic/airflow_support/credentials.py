"""Gets credentials from the connections of Airflow's Kubernetes and Google providers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowNotFoundException

from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.extras import missing_gke_extra
from airflow_provider_kinetic.exceptions import ConfigurationError

if TYPE_CHECKING:
    from airflow_provider_kinetic.core.backends.credentials import Endpoint
    from airflow_provider_kinetic.core.client import Client

# Without this OAuth scope, GKE identifies a service account by its number, not its e-mail address.
EMAIL_SCOPE = "https://www.googleapis.com/auth/userinfo.email"


class ConnectionCredentials:
    """Provides a site's Google and Kubernetes credentials from its Airflow connections."""

    def google(self, site: Site) -> Any:
        """Return Google credentials, or None if the site has no Google connection."""
        if site.gcp_conn_id is None:
            return None
        try:
            from airflow.providers.google.common.hooks.base_google import GoogleBaseHook
        except ImportError:
            raise missing_gke_extra("A Google connection") from None

        class Hook(GoogleBaseHook):
            @property
            def scopes(self) -> Sequence[str]:
                return list(dict.fromkeys([*super().scopes, EMAIL_SCOPE]))

        try:
            return Hook(gcp_conn_id=site.gcp_conn_id).get_credentials()
        except Exception as error:
            raise _connection_error("gcp_conn_id", site.gcp_conn_id, error) from None

    def cluster(self, site: Site) -> Endpoint:
        """Return the address and credentials of the site's Kubernetes API server."""
        if site.target == "gke":
            credentials = self.google(site)
            from airflow_provider_kinetic.core.gcp import gke_endpoint

            return gke_endpoint.endpoint(site, credentials)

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
