"""The operators: two run a function or a program as a job, and two manage a GKE node pool."""

from airflow_provider_kinetic.operators.command import KineticCommandOperator
from airflow_provider_kinetic.operators.job import KineticOperator
from airflow_provider_kinetic.operators.pools import (
    KineticCreateNodePoolOperator,
    KineticDeleteNodePoolOperator,
)

__all__ = [
    "KineticCommandOperator",
    "KineticCreateNodePoolOperator",
    "KineticDeleteNodePoolOperator",
    "KineticOperator",
]
