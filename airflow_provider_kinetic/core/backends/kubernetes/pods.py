"""Helpers that read the status of pods, Jobs and events from the API's JSON."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from airflow_provider_kinetic.core.backends.kubernetes import names
from airflow_provider_kinetic.runtime.contract.protocol import FAILURE_NOTICE

# A healthy node reports a deleted pod's end within this many seconds after the grace period.
_TERMINATION_REPORT_SECONDS = 5


def timestamp(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def condition(item: Any, kind: str, status: str = "True") -> dict[str, Any]:
    """Return a pod's or Job's condition with this type and status, or ``{}``."""
    conditions = item.get("status", {}).get("conditions", ())
    return next((c for c in conditions if (c["type"], c["status"]) == (kind, status)), {})


def latest_event(events: Sequence[Any], subject: str, *reasons: str) -> dict[str, Any]:
    """Return the newest event about the object named ``subject`` with a given reason, or ``{}``."""
    matching = [
        e for e in events if e["involvedObject"]["name"] == subject and e.get("reason") in reasons
    ]
    # Timestamps are whole seconds. Reversing makes the later arrival win a tie.
    return max(reversed(matching), key=lambda e: e.get("lastTimestamp") or "", default={})


def finished_hosts(job: Any) -> set[int]:
    """Return the hosts that have succeeded. The Job lists them even after their pods are gone."""
    hosts: set[int] = set()
    for part in filter(None, job.get("status", {}).get("completedIndexes", "").split(",")):
        first, _, last = part.partition("-")
        hosts.update(range(int(first), int(last or first) + 1))
    return hosts


def main_container(pod: Any) -> dict[str, Any]:
    """Return the spec of the job's own container in a pod, or in a Job's template."""
    # Found by name, because GKE and pod_override may add sidecars.
    containers: list[dict[str, Any]] = pod["spec"]["containers"]
    return next(each for each in containers if each["name"] == names.CONTAINER)


@dataclass(frozen=True)
class Pod:
    """A read-only view of a pod's JSON."""

    raw: Any
    # Whether the pod has been removed from the API server, so that ``raw`` is its last known state.
    is_gone: bool = False

    @property
    def name(self) -> str:
        return str(self.raw["metadata"]["name"])

    @property
    def index(self) -> int:
        return self._number(names.HOST_ANNOTATION)

    @property
    def host(self) -> int:
        """Its index, unless it replaces a worker: that has a log of its own, and may come back."""
        replaced = self._number(names.REPLACED_ANNOTATION)
        return self.index + replaced * self._number(names.WORKERS_ANNOTATION)

    @property
    def status(self) -> dict[str, Any]:
        return dict(self.raw.get("status", {}))

    @property
    def container(self) -> dict[str, Any]:
        """The spec of the job's main container."""
        return main_container(self.raw)

    @property
    def cache_claim(self) -> str | None:
        """The name of the PersistentVolumeClaim that is the cache volume, if one is."""
        volumes = {each["name"]: each for each in self.raw["spec"].get("volumes", ())}
        claim = volumes.get(names.CACHE_VOLUME, {}).get("persistentVolumeClaim")
        return claim["claimName"] if claim else None

    def state(self, kind: str) -> dict[str, Any]:
        """Return the main container's state of a kind, or ``{}`` if it is in another state.

        The kinds are ``waiting``, ``running`` and ``terminated``.
        """
        for container in self.status.get("containerStatuses", ()):
            if container["name"] == names.CONTAINER:
                return dict(container.get("state", {}).get(kind, {}))
        return {}

    @property
    def init_statuses(self) -> list[dict[str, Any]]:
        return list(self.status.get("initContainerStatuses", ()))

    @property
    def placed_at(self) -> float:
        """When the pod got its node, or 0 if it has none."""
        text = condition(self.raw, "PodScheduled").get("lastTransitionTime")
        return timestamp(text) if text else 0.0

    @property
    def has_started(self) -> bool:
        return bool(self.state("running") or self.state("terminated"))

    @property
    def started_or_ended_at(self) -> float:
        """When a pod that has started ended or, if it still runs, when it started."""
        text = self.state("terminated").get("finishedAt") or self.state("running").get("startedAt")
        return timestamp(text) if text else 0.0

    @property
    def has_succeeded(self) -> bool:
        return self.state("terminated").get("exitCode") == 0

    @property
    def was_deleted(self) -> bool:
        return self.is_gone or "deletionTimestamp" in self.raw["metadata"]

    def is_over(self, now: float) -> bool:
        """Return whether the pod has stopped running.

        A lost node reports nothing, so a deleted pod counts as stopped after its grace period.
        """
        return bool(
            self.is_gone
            or self.state("terminated")
            or self.status.get("phase") in ("Succeeded", "Failed")
            or now > self._grace_ends_at() + _TERMINATION_REPORT_SECONDS
        )

    def _number(self, annotation: str) -> int:
        return int(self.raw["metadata"].get("annotations", {}).get(annotation, 0))

    def _grace_ends_at(self) -> float:
        """Return when a deleted pod's grace period ends, or a short one if its node is silent."""
        metadata = self.raw["metadata"]
        if "deletionTimestamp" not in metadata:
            return math.inf
        ends_at = timestamp(metadata["deletionTimestamp"])
        # The controller that notices a silent node changes only the first of these.
        if condition(self.raw, "Ready", "False") and condition(self.raw, "ContainersReady"):
            ends_at -= max(0, metadata.get("deletionGracePeriodSeconds", 0) - FAILURE_NOTICE)
        return ends_at
