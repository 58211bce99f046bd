"""The error for an optional dependency that is not installed."""

from airflow_provider_kinetic.exceptions import ConfigurationError


def missing_gke_extra(what: str) -> ConfigurationError:
    """Return the error to raise when the feature ``what`` is used without the gke extra."""
    return ConfigurationError(
        f"{what} needs the gke extra; from the provider's source, run: pip install '.[gke]'"
    )
