"""The path under which deferred tasks store the node pool trigger."""

from airflow_provider_kinetic.triggers.node_pool import KineticNodePoolTrigger

__all__ = ["KineticNodePoolTrigger"]
