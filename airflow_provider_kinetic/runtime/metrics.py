"""The path under which the first release's pickles store ``log_metrics``."""

from airflow_provider_kinetic.runtime.user.metrics import log_metrics

__all__ = ["log_metrics"]
