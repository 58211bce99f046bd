"""The credentials that a backend gets from whoever connects to it."""

import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.runtime.stores.s3.client import S3Access


@dataclass(frozen=True)
class Endpoint:
    """The address, TLS settings and credentials of a cluster's API server."""

    url: str
    tls: ssl.SSLContext
    # Returns the Authorization header. Called before each request to refresh a token; may block.
    authorization: Callable[[], str | None]
    server_name: str | None = None
    proxy: str | None = None
    is_autopilot: bool = False


class Credentials(Protocol):
    """Supplies credentials for a site. It may block, and is asked again after they are denied."""

    def google(self, site: Site) -> Any:
        """Return Google credentials, or None for the environment's."""

    def s3(self, site: Site) -> S3Access:
        """Return the address and credentials of the S3 server."""

    def cluster(self, site: Site) -> Endpoint:
        """Return the address and credentials of the site's Kubernetes API server."""
