"""The ways in which clusters label their nodes, and the registry that chooses one by name."""

from airflow_provider_kinetic.core.backends.kubernetes.node_labels.base import NodeLabels
from airflow_provider_kinetic.core.backends.kubernetes.node_labels.custom import CustomLabels
from airflow_provider_kinetic.core.backends.kubernetes.node_labels.gke import GkeLabels
from airflow_provider_kinetic.core.backends.kubernetes.node_labels.karpenter import KarpenterLabels
from airflow_provider_kinetic.core.backends.kubernetes.node_labels.nvidia import NvidiaLabels
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.node_selectors import CUSTOM

# By the value of ``Site.node_labels``. A site does not hold a map's selectors.
NODE_LABELS: dict[str, NodeLabels] = {
    "gke": GkeLabels(),
    "karpenter": KarpenterLabels("karpenter", "karpenter.k8s.aws"),
    "eks-auto": KarpenterLabels("eks-auto", "eks.amazonaws.com"),
    "nvidia": NvidiaLabels(),
    CUSTOM: CustomLabels({}),
}


def of_connection(conn: ConnectionConfig, *, is_autopilot: bool = False) -> NodeLabels:
    """Return the node labels by which a connection's jobs are placed."""
    if conn.site.node_labels == CUSTOM:
        return CustomLabels(conn.node_selectors)
    if is_autopilot:
        return GkeLabels(is_autopilot=True)
    return NODE_LABELS[conn.site.node_labels]
