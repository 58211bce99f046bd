"""What to say of an extra that is not installed."""

from airflow_provider_kinetic.exceptions import ConfigurationError


def needs_gke(what: str) -> ConfigurationError:
    return ConfigurationError(
        f"{what} needs the gke extra; from the provider's source, run: pip install '.[gke]'"
    )
