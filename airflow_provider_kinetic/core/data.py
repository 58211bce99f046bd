"""The path under which the first release's pickles store ``Data``."""

from airflow_provider_kinetic.core.config.data import Data

__all__ = ["Data"]
