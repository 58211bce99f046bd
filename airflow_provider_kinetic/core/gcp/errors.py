"""The errors of Google's APIs, with the role or the quota that would cure them."""

from collections.abc import Iterator
from contextlib import contextmanager

from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.retry import AccessDenied
from airflow_provider_kinetic.runtime.stores.gcs.client import google_errors


class ApiDisabled(AccessDenied):
    """An API is not enabled in the project, or was enabled only minutes ago."""


def out_of_quota(action: str, message: str) -> ConfigurationError:
    """Return the error to raise when ``action`` failed for lack of quota."""
    return ConfigurationError(
        f"Google could not {action} ({message.rstrip('.')}); ask for more quota under IAM & Admin "
        "in the Cloud console, or choose another zone, and run this again."
    )


@contextmanager
def api_errors(action: str, role: str) -> Iterator[None]:
    """Translate the exceptions of a call that does ``action`` and needs ``role``."""
    # Imported here, as every command loads this module.
    from google.api_core import exceptions as api

    if_denied = f"grant Airflow's service account {role}"
    with google_errors(action, if_denied=if_denied, if_invalid="correct the connection"):
        try:
            yield
        except api.Forbidden as error:
            if "quota" in error.message.lower() and "quota project" not in error.message.lower():
                raise out_of_quota(action, error.message) from None
            if "has not been used in project" in error.message:
                raise ApiDisabled(
                    f"Google refused to {action} ({error.message}); enable the API or, if you just "
                    "have, run this again in a few minutes."
                ) from None
            raise
