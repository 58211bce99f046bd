"""Pure functions that keep a job's pods on the image that its tag named at first.

Only the nodes can resolve a tag, as the worker may have no access to the registry. So a pod's
status gives the digest, and the Job keeps it in an annotation, where no pod can change it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from airflow_provider_kinetic.core.backends.base import Phase, Status
from airflow_provider_kinetic.core.backends.kubernetes import names
from airflow_provider_kinetic.core.backends.kubernetes.pods import Pod, main_container
from airflow_provider_kinetic.core.config.identity import digest
from airflow_provider_kinetic.runtime.contract.pins import DIGEST, ImagePin, mixed_images

# With a hash of an image's name after it. The value is the image's digest, or empty until known.
_ANNOTATION = "kinetic/image-"


def as_annotations(digests: Mapping[str, str]) -> dict[str, str]:
    """Return the annotations that keep the digests of these images."""
    return {_key(image): value for image, value in digests.items()}


def kept_by(job: Any, pods: Sequence[Pod] = ()) -> dict[str, str]:
    """Return a Job's annotations of digests. Its pods supply its own image's, if it lacks that."""
    listed = job["metadata"].get("annotations", {})
    kept = {key: value for key, value in listed.items() if key.startswith(_ANNOTATION)}
    if seen := _seen(job, pods):
        kept[_key(_name(job))] = seen[0]
    return kept


def pin(job: Any, kept: Mapping[str, str]) -> None:
    """Give a Job that is yet to be created these annotations, and its image's digest among them."""
    container = _container(job)
    job["metadata"]["annotations"] |= {_key(_name(job)): "", **kept}
    if "@" not in container["image"] and (value := kept.get(_key(container["image"]))):
        container["image"] += f"@{value}"


def is_pinned(job: Any) -> bool:
    """Return whether a Job's image has a digest that its task does not name."""
    return _name(job) != str(_container(job)["image"])


def with_image(status: Status, job: Any, pods: Sequence[Pod]) -> Status:
    """Return a status with the image that the pods run, or one that ends them if they differ."""
    # A Job of an earlier release has no annotation, and is left to run.
    if not job or not kept_by(job) or not any(map(_image_id, pods)):
        return status
    seen = _seen(job, pods)
    if len(seen) > 1 and status.phase is not Phase.ENDED:
        failure = mixed_images(" and ".join(each[:19] for each in seen))
        return Status(Phase.ENDED, failure=failure, can_restart=True)
    if len(seen) > 1 or status.phase is Phase.WAITING:
        return status
    return replace(status, image=ImagePin(image=_name(job), digest="".join(seen)))


def _seen(job: Any, pods: Sequence[Pod]) -> list[str]:
    """Return the digests of a Job's image: the one that it keeps first, and then by host."""
    image = _container(job)["image"]
    # A node that has an image under several digests reports any of them.
    if "@" in image:
        return re.findall(DIGEST, image)
    seen = [job["metadata"].get("annotations", {}).get(_key(image), "")]
    for pod in sorted(pods, key=lambda pod: pod.host):
        name, _, value = _image_id(pod).rpartition("://")[2].partition("@")
        # Otherwise it was loaded onto the node, or pulled by another name, and could not be pulled.
        if _repository(name) == _repository(pod.container["image"]):
            seen += re.findall(DIGEST, value)
    return list(dict.fromkeys(filter(None, seen)))


def _image_id(pod: Pod) -> str:
    """Return what a node says of the image that a host runs, or '' before that has started."""
    statuses = pod.status.get("containerStatuses", ())
    return "".join(each.get("imageID", "") for each in statuses if each["name"] == names.CONTAINER)


def _name(job: Any) -> str:
    """Return a Job's image as its task names it."""
    image: str = _container(job)["image"]
    name, _, value = image.partition("@")
    return name if job["metadata"].get("annotations", {}).get(_key(name)) == value else image


def _repository(image: str) -> str:
    untagged = re.sub(r"(:[^:/@]+)?(@.*)?$", "", image)
    return re.sub(r"^((index\.)?docker\.io/)?(library/)?", "", untagged)


def _key(image: str) -> str:
    return _ANNOTATION + digest(image)[:16]


def _container(job: Any) -> dict[str, Any]:
    return main_container(job["spec"]["template"])
