"""Run an Airflow task on a TPU, a GPU or this machine with one decorator.

Names load on first use: DAG files import this module at every parse, and jobs import it where
there is no Airflow.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_provider_kinetic import testing as testing
    from airflow_provider_kinetic.core.config.data import Data
    from airflow_provider_kinetic.core.config.env_vars import SecretRef
    from airflow_provider_kinetic.decorators import kinetic_task
    from airflow_provider_kinetic.runtime.user.api import (
        commit,
        host_count,
        host_index,
        output_dir,
        preempted,
    )
    from airflow_provider_kinetic.runtime.user.metrics import log_metrics
    from airflow_provider_kinetic.runtime.user.shards import Shards
    from airflow_provider_kinetic.standalone.api import (
        JobHandle,
        RemoteFunction,
        attach,
        list_jobs,
        run,
    )

__version__ = "0.2.0"
__all__ = [
    "Data",
    "JobHandle",
    "RemoteFunction",
    "SecretRef",
    "Shards",
    "attach",
    "commit",
    "host_count",
    "host_index",
    "kinetic_task",
    "list_jobs",
    "log_metrics",
    "output_dir",
    "preempted",
    "run",
]

_LAZY_EXPORTS = {
    "Data": "core.config.data",
    "JobHandle": "standalone.api",
    "RemoteFunction": "standalone.api",
    "SecretRef": "core.config.env_vars",
    "Shards": "runtime.user.shards",
    "attach": "standalone.api",
    "commit": "runtime.user.api",
    "host_count": "runtime.user.api",
    "host_index": "runtime.user.api",
    "kinetic_task": "decorators",
    "list_jobs": "standalone.api",
    "log_metrics": "runtime.user.metrics",
    "output_dir": "runtime.user.api",
    "preempted": "runtime.user.api",
    "run": "standalone.api",
}
_MODULES = (
    *("exceptions", "hooks", "integrations", "keras_callbacks"),
    *("operators", "testing", "triggers"),
)

if not TYPE_CHECKING:  # Hidden, so that a type checker still reports a misspelt name.

    def __getattr__(name: str) -> object:
        if name in _LAZY_EXPORTS:
            return getattr(import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)
        if name in _MODULES:
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
