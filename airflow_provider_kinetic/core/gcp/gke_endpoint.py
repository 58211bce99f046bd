"""Looks up a GKE cluster's API server without gcloud."""

from __future__ import annotations

import base64
import functools
import ssl
from typing import Any

from google.auth.transport.requests import Request

from airflow_provider_kinetic.core.backends.credentials import Endpoint
from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.gcp.provision.clusters import Gke
from airflow_provider_kinetic.runtime.contract.retry import Unavailable


def endpoint(site: Site, credentials: Any) -> Endpoint:
    """Return the cluster's endpoint: its DNS name if that is public, or else its IP address."""
    gke = Gke(site, credentials)
    cluster = gke.existing_cluster()

    def authorization() -> str:
        if not credentials.valid:
            with gke.describing():
                credentials.refresh(Request())
        return f"Bearer {credentials.token}"

    is_autopilot = cluster.autopilot.enabled
    build = functools.partial(Endpoint, authorization=authorization, is_autopilot=is_autopilot)
    dns = cluster.control_plane_endpoints_config.dns_endpoint_config
    if dns.allow_external_traffic and dns.endpoint:  # A public CA signs its certificate.
        return build(f"https://{dns.endpoint}", ssl.create_default_context())
    if not cluster.endpoint:
        raise Unavailable(f"The cluster {gke.name} has no address yet.")
    authority = base64.b64decode(cluster.master_auth.cluster_ca_certificate).decode()
    tls = ssl.create_default_context(cadata=authority)
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return build(f"https://{cluster.endpoint}", tls)
