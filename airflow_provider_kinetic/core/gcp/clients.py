"""Google's clients, with their errors in our terms."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import requests
from google.api_core import exceptions as api
from google.auth import exceptions as auth

from airflow_provider_kinetic.core.gcp.provision.plan import ApiDisabled
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, Unavailable

T = TypeVar("T")
# Outages are the caller's to ride out.
ONE_TRY: dict[str, Any] = {"retry": None, "timeout": 30.0}


def _options(service: str, ending: str = "") -> dict[str, str] | None:
    # gcloud's own setting, for Private Service Connect and for tests.
    override = os.environ.get(f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{service.upper()}", "").rstrip("/")
    return {"api_endpoint": override + ending} if override else None


def discover(service: str, version: str, credentials: Any) -> Any:
    """Return a client for an API for which the Google provider installs none of its own."""
    from googleapiclient.discovery import build

    return build(service, version, credentials=credentials, client_options=_options(service, "/"))


def execute(request: Any) -> Any:
    """Run a request of a discovered client, and raise what the other clients would."""
    from googleapiclient.errors import HttpError
    from httplib2 import HttpLib2Error

    try:
        return request.execute()
    except HttpError as error:
        raise api.from_http_status(error.status_code, error.reason) from None
    except (HttpLib2Error, OSError) as error:
        raise api.ServiceUnavailable(str(error)) from None


def connect(kind: Callable[..., T], service: str, credentials: Any) -> T:
    # REST, as gRPC does not survive the forks of Airflow's workers.
    return kind(credentials=credentials, transport="rest", client_options=_options(service))


def out_of_quota(action: str, said: str) -> ConfigurationError:
    return ConfigurationError(
        f"Google could not {action} ({said.rstrip('.')}); ask for more quota under IAM & Admin in "
        "the Cloud console, or choose another zone, and run this again."
    )


@contextmanager
def explained(action: str, role: str) -> Iterator[None]:
    try:
        yield
    except (api.Forbidden, api.Unauthorized) as error:
        if "quota" in error.message.lower() and "quota project" not in error.message.lower():
            raise out_of_quota(action, error.message) from None
        if "has not been used in project" in error.message:
            raise ApiDisabled(
                f"Google refused to {action} ({error.message}); enable the API or, if you just "
                "have, run this again in a few minutes."
            ) from None
        raise AccessDenied(
            f"Google refused to {action} ({error.message}); grant Airflow's service account {role}."
        ) from None
    except (api.NotFound, api.BadRequest) as error:
        raise ConfigurationError(
            f"Google could not {action} ({error.message}); correct the connection."
        ) from None
    except auth.RefreshError as error:
        if error.retryable or isinstance(error.__cause__, auth.TransportError):
            raise Unavailable(f"Google's token service is unavailable ({error}).") from None
        raise AccessDenied(
            f"Google refused the credentials ({error}); correct those of gcp_conn_id."
        ) from None
    except (api.GoogleAPIError, auth.TransportError, requests.RequestException) as error:
        raise Unavailable(f"Google's API is unavailable ({str(error)[:200]}).") from None
