"""Triggers that wait for a job or a node pool without holding a worker."""

from airflow_provider_kinetic.triggers.job import KineticJobTrigger

__all__ = ["KineticJobTrigger"]
