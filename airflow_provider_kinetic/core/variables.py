"""The path under which XComs and pickles store ``SecretRef``."""

from airflow_provider_kinetic.core.config.env_vars import SecretRef

__all__ = ["SecretRef"]
