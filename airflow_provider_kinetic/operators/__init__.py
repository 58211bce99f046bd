"""The operators: one runs a function as a job, and two create and delete a GKE node pool."""

from airflow_provider_kinetic.operators.job import KineticOperator
from airflow_provider_kinetic.operators.pools import (
    KineticCreateNodePoolOperator,
    KineticDeleteNodePoolOperator,
)

__all__ = ["KineticCreateNodePoolOperator", "KineticDeleteNodePoolOperator", "KineticOperator"]
