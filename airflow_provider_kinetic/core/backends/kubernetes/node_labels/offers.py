"""Finding out which accelerator a node offers, by the labels that jobs would select it with."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from airflow_provider_kinetic.core.backends.kubernetes.node_labels.base import (
    NodeLabels,
    NodeRequest,
)
from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.core.config.accelerators import RESOURCES, Accelerator
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.exceptions import ConfigurationError


class Offer(NamedTuple):
    """A node or a node pool, with the largest accelerator that it can provide."""

    name: str
    hardware: Accelerator
    # The options that a task must set to run there, such as spot=True.
    options: dict[str, Any]


def of_nodes(nodes: Iterable[Any], node_labels: NodeLabels) -> Iterator[Offer]:
    """Yield the offer of each node that has a GPU or TPU."""
    requests = list(_requests(node_labels))
    for node in nodes:
        labels, capacity = node["metadata"].get("labels", {}), node["status"]["capacity"]
        for hardware, is_spot, request in requests:
            chips = int(capacity.get(RESOURCES[hardware.kind], "0"))
            if hardware.fits_host(chips) and request.accepts(labels):
                options = ({"spot": True} if is_spot else {}) | node_labels.options_for(labels)
                yield Offer(node["metadata"]["name"], hardware, options)
                break


def _requests(node_labels: NodeLabels) -> Iterator[tuple[Accelerator, bool, NodeRequest]]:
    """Yield what each accelerator asks of a node, from the most demanding to the least."""
    shapes = accelerators.all_shapes()
    for hardware in sorted(shapes, key=lambda each: (not each.model, -each.chips_per_host)):
        for spot in (True, False):
            with suppress(ConfigurationError):
                options = JobOptions(accelerator=hardware.name, hosts=hardware.hosts, spot=spot)
                yield hardware, spot, node_labels.request(options)
