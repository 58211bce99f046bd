"""The connection as a script or the command line sees it, outside any task."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_provider_kinetic.airflow_support import connections, secret_lookup
from airflow_provider_kinetic.airflow_support.credentials import EMAIL_SCOPE, ConnectionCredentials
from airflow_provider_kinetic.core.client import Client
from airflow_provider_kinetic.core.config.connection import PLACE, ConnectionConfig, Site
from airflow_provider_kinetic.exceptions import ConfigurationError

# Kinetic's own, so that KINETIC_PROJECT alone finds a cluster that it made.
GKE_DEFAULTS = {"target": "gke", "zone": "us-central1-a", "cluster": "kinetic-cluster"}


class TerminalCredentials(ConnectionCredentials):
    def google(self, site: Site) -> Any:
        """With no Google connection, a person at a terminal uses their own login."""
        if site.gcp_conn_id != "google_cloud_default" or has_connection(site.gcp_conn_id):
            return super().google(site)
        import google.auth

        try:
            scopes = ["https://www.googleapis.com/auth/cloud-platform", EMAIL_SCOPE]
            return google.auth.default(scopes)[0]
        except google.auth.exceptions.GoogleAuthError:
            raise ConfigurationError(
                "There are no Google credentials; set GOOGLE_APPLICATION_CREDENTIALS, add the "
                "connection google_cloud_default, or run: gcloud auth application-default login"
            ) from None


@dataclass(frozen=True)
class Settings:
    profile: ConnectionConfig
    # Where each value that is no default came from.
    sources: dict[str, str]

    def connect(self) -> Client:
        return Client.connect(self.profile.site, TerminalCredentials())


def use_airflows_database() -> None:
    """Outside a task, Airflow looks there for connections only if it takes this for a server."""
    os.environ.setdefault("_AIRFLOW_PROCESS_CONTEXT", "server")


def has_connection(conn_id: str) -> bool:
    return secret_lookup.connection(conn_id) is not None


def place(given: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """Return what the arguments and the environment say of the cluster, and which said each."""
    values, sources = {}, {}
    for name in PLACE:
        variable = f"KINETIC_{name.upper()}"
        if value := given.get(name) or os.environ.get(variable, "").strip():
            values[name], sources[name] = value, "argument" if given.get(name) else variable
    return values, sources


def load_settings(conn_id: str, given: Mapping[str, Any]) -> Settings:
    use_airflows_database()
    stored, (overrides, sources) = connections.fields(conn_id), place(given)
    own = {name: f"connection {conn_id}" for name, value in (stored or {}).items() if value}
    if stored is None and "project" in overrides:
        stored = GKE_DEFAULTS
    return Settings(connections.profile(conn_id, stored, overrides), own | sources)
