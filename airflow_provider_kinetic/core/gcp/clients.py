"""Creates Google Cloud API clients, and translates their errors into the provider's."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from google.api_core import exceptions as api

from airflow_provider_kinetic.core.config.connection import Site
from airflow_provider_kinetic.core.gcp.errors import api_errors
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.stores import BucketUri, parse_bucket_uri

T = TypeVar("T")
# Call options that turn off the library's retries, because callers have their own retry policy.
ONE_TRY: dict[str, Any] = {"retry": None, "timeout": 30.0}


def _options(service: str, suffix: str = "") -> dict[str, str] | None:
    """Return client options with gcloud's endpoint override for a service, if one is set."""
    # Private Service Connect and the tests use this variable.
    override = os.environ.get(f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{service.upper()}", "").rstrip("/")
    return {"api_endpoint": override + suffix} if override else None


def discover(service: str, version: str, credentials: Any) -> Any:
    """Return a discovery-based client, for an API whose library the Google provider lacks."""
    from googleapiclient.discovery import build

    return build(service, version, credentials=credentials, client_options=_options(service, "/"))


def execute(request: Any) -> Any:
    """Run a discovery-based client's request, raising ``google.api_core`` exceptions on failure."""
    from googleapiclient.errors import HttpError
    from httplib2 import HttpLib2Error

    try:
        return request.execute()
    except HttpError as error:
        raise api.from_http_status(error.status_code, error.reason) from None
    except (HttpLib2Error, OSError) as error:
        raise api.ServiceUnavailable(str(error)) from None


def call_as_owner(action: str, request: Any, *tolerated: type[Exception]) -> Any:
    """Run a request that sets up a project. Return None if it raises a ``tolerated`` error."""
    with api_errors(action, "roles/owner"), suppress(*tolerated):
        return execute(request)
    return None


def connect(kind: Callable[..., T], service: str, credentials: Any) -> T:
    """Create a Cloud client of the class ``kind``."""
    # Use REST, because gRPC does not survive the forks of Airflow's workers.
    return kind(credentials=credentials, transport="rest", client_options=_options(service))


def google_bucket(site: Site, purpose: str) -> BucketUri:
    """Return the site's store, and raise unless it is in Cloud Storage."""
    store = parse_bucket_uri(site.store)
    if store is None or store.scheme != "gs":
        raise ConfigurationError(
            f"{purpose} needs a gs:// store, and the connection has {site.store}; change that."
        )
    return store
