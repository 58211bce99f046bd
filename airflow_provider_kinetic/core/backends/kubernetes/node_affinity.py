"""Building, reading and evaluating a pod's required node affinity."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"

Expression = dict[str, Any]
# One node selector term: expressions that must all match. A node must match any one term.
Term = list[Expression]


def one_of(label: str, *values: str) -> Expression:
    return {"key": label, "operator": "In", "values": list(values)}


def none_of(label: str, *values: str) -> Expression:
    """Return the expression for nodes that lack the label, or have it with another value."""
    return {"key": label, "operator": "NotIn", "values": list(values)}


def absent(label: str) -> Expression:
    return {"key": label, "operator": "DoesNotExist"}


def matches(term: Term, labels: Mapping[str, str]) -> bool:
    """Return whether a node meets a term of ``one_of`` and ``none_of`` expressions."""
    return all(
        (labels.get(each["key"]) in each["values"]) == (each["operator"] == "In") for each in term
    )


def terms_of(spec: dict[str, Any]) -> list[Term]:
    return [term.get("matchExpressions", []) for term in _selector_terms(spec)]


def has_expression(spec: dict[str, Any], expression: Expression) -> bool:
    return any(expression in term for term in terms_of(spec))


def selected_labels(spec: dict[str, Any]) -> set[str]:
    """Return the labels that a pod requires of its node."""
    labels = set(spec.get("nodeSelector", ()))
    for term in terms_of(spec):
        labels |= {each["key"] for each in term if each["operator"] in ("In", "Exists")}
    return labels


def with_terms(spec: dict[str, Any], terms: list[Term]) -> dict[str, Any]:
    """Return a pod spec whose node must match one of ``terms``, as well as one of its own."""
    if not any(terms):
        return spec
    spec = copy.deepcopy(spec)
    combined = [
        {**own, "matchExpressions": [*own.get("matchExpressions", ()), *term]}
        for own in _selector_terms(spec) or [{}]
        for term in terms
    ]
    node_affinity = spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    node_affinity[REQUIRED] = {"nodeSelectorTerms": combined}
    return spec


def _selector_terms(spec: dict[str, Any]) -> list[dict[str, Any]]:
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get(REQUIRED, {})
    return list(required.get("nodeSelectorTerms", ()))
