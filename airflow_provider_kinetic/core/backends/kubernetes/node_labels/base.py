"""The interface of a cluster's node labels, with what most clusters have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from airflow_provider_kinetic.core.backends.base import Submission
from airflow_provider_kinetic.core.backends.kubernetes import capacity
from airflow_provider_kinetic.core.backends.kubernetes.node_affinity import (
    Term,
    has_expression,
    matches,
    none_of,
)
from airflow_provider_kinetic.core.backends.kubernetes.pods import Pod
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.exceptions import ConfigurationError

# Without these, an autoscaler evicts a running pod to save a node.
SAFE_TO_EVICT = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
DO_NOT_DISRUPT = {"karpenter.sh/do-not-disrupt": "true"}


@dataclass(frozen=True, kw_only=True)
class NodeRequest:
    """What a job's pod asks of its node."""

    selector: dict[str, str] = field(default_factory=dict)
    # What a selector cannot say. The node must match one of the terms.
    terms: list[Term] = field(default_factory=lambda: [[]])
    # The keys of the taints to tolerate, besides the accelerator's own.
    taints: list[str] = field(default_factory=list)
    annotations: dict[str, str] = field(default_factory=lambda: SAFE_TO_EVICT | DO_NOT_DISRUPT)
    # The label that the nodes of one TPU slice share, if the job needs a whole slice.
    slice_label: str | None = None

    def accepts(self, labels: Mapping[str, str]) -> bool:
        """Return whether a node with these labels meets the request."""
        is_selected = self.selector.items() <= labels.items()
        return is_selected and any(matches(term, labels) for term in self.terms)


class NodeLabels(ABC):
    """How a cluster's nodes show their accelerator and capacity type."""

    # The setting, as messages quote it.
    setting: str
    # Each label that marks a spot node, with its value there.
    spot_labels: ClassVar[dict[str, str]] = {}
    # Whether nodes are made for each pod, so that the present ones do not show what can run.
    has_nodes_on_demand = False
    advice = capacity.Advice()

    @abstractmethod
    def request(self, options: JobOptions) -> NodeRequest:
        """Return what a job asks of its node. Raise for an option that the labels cannot say."""

    def exclusions(self, submission: Submission, selected: set[str]) -> list[Term]:
        """Return the terms that keep a job off capacity that it did not ask for.

        :param selected: The labels by which the pod selects nodes, also through an override.
        """
        options = submission.options
        # Kueue chooses the capacity itself.
        if options.hardware.kind == "cpu" or options.hardware.spot or options.kueue_queue:
            return [[]]
        if selected & {*self.spot_labels, "kubernetes.io/hostname"}:
            return [[]]
        return [self._not_spot()]

    def options_for(self, labels: Mapping[str, str]) -> dict[str, Any]:
        """Return the options other than ``spot`` that a task needs to run on a node."""
        return {}

    def why_unplaced(self, accelerator: str, pod: Pod, events: Sequence[Any]) -> str:
        """Return why the pod has no node."""
        avoids_spot = any(has_expression(pod.raw["spec"], each) for each in self._not_spot())
        return capacity.why_unplaced(accelerator, pod, events, self.advice, avoids_spot)

    def _not_spot(self) -> Term:
        return [none_of(label, value) for label, value in self.spot_labels.items()]

    def _refuse_options(self, options: JobOptions, *names: str) -> None:
        """Raise if the job asks for a TPU, or sets one of the named options."""
        if options.hardware.kind == "tpu":
            raise self._refusal(options.hardware.name, "TPUs need a cluster with GKE's labels")
        for name in names:
            if getattr(options, name):
                raise self._refusal(f"{name}=", "leave it out, or select nodes in pod_override")

    def _refusal(self, what: str, remedy: str) -> ConfigurationError:
        return ConfigurationError(
            f"A cluster whose node_labels is {self.setting} cannot provide {what}; {remedy}."
        )
