"""Node labels that the connection lists itself, as a map from accelerator name to selector."""

from __future__ import annotations

from airflow_provider_kinetic.core.backends.kubernetes.node_affinity import one_of
from airflow_provider_kinetic.core.backends.kubernetes.node_labels.base import (
    NodeLabels,
    NodeRequest,
)
from airflow_provider_kinetic.core.config.node_selectors import Selectors, key_of
from airflow_provider_kinetic.core.config.options import JobOptions


class CustomLabels(NodeLabels):
    """The connection's own selectors. An entry without a count serves every count of its model."""

    setting = "a map"

    def __init__(self, selectors: Selectors) -> None:
        self._selectors = selectors

    def request(self, options: JobOptions) -> NodeRequest:
        self._refuse_options(options, "flex_start", "reservation")
        hardware = options.hardware
        keys = key_of(hardware), key_of(hardware, with_count=False)
        key = next((key for key in keys if key in self._selectors), None)
        if key is None:
            if hardware.model or hardware.spot:
                remedy = f"add {keys[1]!r} to the map, which has {', '.join(self._selectors)}"
                raise self._refusal(keys[0], remedy)
            return NodeRequest()
        labels = self._selectors[key].items()
        return NodeRequest(
            selector={label: values[0] for label, values in labels if len(values) == 1},
            terms=[[one_of(label, *values) for label, values in labels if len(values) > 1]],
            # A pool that is set aside is usually tainted with the key of its label.
            taints=list(self._selectors[key]),
        )
