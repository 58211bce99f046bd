"""Translating the exceptions of Google's client libraries, for Cloud Storage and the other APIs."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied, Unavailable

# 409 is Google's answer to two changes at once.
_TEMPORARY = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)


@contextmanager
def google_errors(action: str, *, if_denied: str, if_invalid: str) -> Iterator[None]:
    """Raise ``AccessDenied``, ``Unavailable`` or ``ConfigurationError`` for a failed request.

    :param action: What the request does, such as "read the policy".
    :param if_denied: The remedy for a missing permission.
    :param if_invalid: The remedy for any other error that a retry cannot cure.
    """
    import requests
    from google.api_core import exceptions as api
    from google.auth import exceptions as auth

    try:
        yield
    except (api.Forbidden, api.Unauthorized) as error:
        raise AccessDenied(f"Google refused to {action} ({brief(error)}); {if_denied}.") from None
    except (auth.DefaultCredentialsError, auth.RefreshError) as error:
        if error.retryable or isinstance(error.__cause__, auth.TransportError):
            raise Unavailable(f"Google's token service is unavailable ({brief(error)}).") from None
        raise AccessDenied(
            f"There are no working Google credentials to {action} ({brief(error)}); in Airflow, "
            "set or correct gcp_conn_id, and in a job, set up Workload Identity."
        ) from None
    except (
        api.GoogleAPIError,
        auth.TransportError,
        requests.RequestException,
        ConnectionError,
    ) as error:
        status = getattr(error, "code", None) or HTTPStatus.SERVICE_UNAVAILABLE
        if 400 <= status < 500 and status not in _TEMPORARY:
            message = f"Google could not {action} ({status:d}: {brief(error)}); {if_invalid}."
            raise ConfigurationError(message) from None
        raise Unavailable(f"Cannot {action}: Google is unavailable ({brief(error)}).") from None


def brief(error: BaseException) -> str:
    """Return an error's message as one short line."""
    cause = getattr(error, "cause", None) or error
    return " ".join(str(getattr(cause, "message", cause)).split())[:600]
