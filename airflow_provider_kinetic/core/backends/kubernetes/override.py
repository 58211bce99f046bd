"""Merges the user's ``pod_override`` into the generated pod template."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_provider_kinetic.core.backends.kubernetes.names import CONTAINER
from airflow_provider_kinetic.exceptions import ConfigurationError

# Lists that are merged item by item, and the field that identifies an item. Others are replaced.
_MERGE_KEYS = {
    "containers": "name",
    "env": "name",
    "volumes": "name",
    "volumeMounts": "mountPath",
    "tolerations": "key",
}


def apply(pod: dict[str, Any], override: Any) -> dict[str, Any]:
    """Return ``pod`` merged with ``override``, which is a dict, a ``V1Pod`` or None.

    Raises ``ConfigurationError`` if the override is malformed or changes a part that the job needs.
    """
    if override is None:
        return pod
    changes = dict(override) if isinstance(override, Mapping) else _from_model(override)
    if unknown := changes.keys() - {"apiVersion", "kind", "metadata", "spec"}:
        name = next(iter(unknown))
        raise ConfigurationError(
            f"pod_override has {name!r} at its top; give a pod, like {{'spec': {{{name!r}: ...}}}}."
        )
    try:
        merged = {part: _merge(pod[part], changes.get(part), part) for part in pod}
        before, after = _fixed_parts(pod, pod), _fixed_parts(merged, pod)
    except (AttributeError, KeyError, TypeError):
        raise ConfigurationError(
            "pod_override does not have the shape of a pod; compare it with a pod's manifest."
        ) from None
    if changed := [name for name in before if before[name] != after[name]]:
        name = changed[0]
        raise ConfigurationError(f"pod_override changes {name}, which the job needs; leave it out.")
    return merged


def _from_model(pod: object) -> dict[str, Any]:
    from kubernetes.client import ApiClient

    with ApiClient() as client:
        return dict(client.sanitize_for_serialization(pod))


def _merge(base: Any, change: Any, field: str) -> Any:
    """Merge ``change`` into ``base`` recursively. ``field`` is the key that holds both."""
    if change is None:
        return base
    if isinstance(base, dict):
        return base | {name: _merge(base.get(name), item, name) for name, item in change.items()}
    if not isinstance(base, list) or field not in _MERGE_KEYS:
        return change
    key = _MERGE_KEYS[field]
    items = {item[key]: item for item in base}
    for index, item in enumerate(change):
        if field == "containers":
            name = item.get(key) or CONTAINER
            items[name] = _merge(items.get(name), {**item, key: name}, "container")
        else:
            items[item.get(key, index)] = item
    return list(items.values())


def _fixed_parts(pod: dict[str, Any], generated: dict[str, Any]) -> dict[str, object]:
    """Return the parts of ``pod`` that an override must not change, by their name in errors."""
    container, labels = pod["spec"]["containers"][0], pod["metadata"]["labels"]
    return {
        "restartPolicy": pod["spec"]["restartPolicy"],
        "the command": (container["command"], container.get("args")),
        **{f"the label {name}": labels[name] for name in generated["metadata"]["labels"]},
    }
