"""The path under which the first release's pickles store the functions that a job calls."""

from airflow_provider_kinetic.runtime.user.api import (
    commit,
    host_count,
    host_index,
    output_dir,
    preempted,
)

__all__ = ["commit", "host_count", "host_index", "output_dir", "preempted"]
