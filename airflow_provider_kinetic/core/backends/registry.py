"""Choosing the backend for a connection's target."""

from airflow_provider_kinetic.core.backends.base import Backend, Capabilities
from airflow_provider_kinetic.core.backends.local.backend import LocalBackend
from airflow_provider_kinetic.core.config.connection import Site


def backend_class(site: Site) -> type[Backend]:
    if site.is_local:
        return LocalBackend
    # Imported here, as the Kubernetes libraries are slow to load.
    from airflow_provider_kinetic.core.backends.kubernetes.backend import KubernetesBackend

    return KubernetesBackend


def capabilities(site: Site) -> Capabilities:
    return backend_class(site).capabilities
