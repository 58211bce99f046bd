"""Pure functions that make the Job of a restart from the Job of the attempt before.

That Job must come from the API server, where no pod can tamper with it. A record, which a pod can
rewrite, only selects among the accelerators and memory sizes that the Job lists.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Sequence

from airflow_provider_kinetic.core.backends.kubernetes import image_digests, names
from airflow_provider_kinetic.core.backends.kubernetes.manifest import Manifest, held, queue_of
from airflow_provider_kinetic.core.backends.kubernetes.pods import Pod, main_container
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord


def next_job(
    previous: Manifest, record: JobRecord, seconds_used: float, pods: Sequence[Pod] = ()
) -> Manifest:
    """Return the Job for a restart: a copy of the previous one, or that of another choice.

    :param pods: Those that are left of the previous Job, which show the image that it ran.
    """
    listed = previous["metadata"].get("annotations", {})
    try:
        if int(listed.get(names.CHOICE_ANNOTATION, 0)) == record.choice:
            job = _copy_of(previous)
            if record.passed_over:
                job = held(job, names.FOR_PAUSE)
        else:
            job = _of_choice(previous, record.choice)
        if record.memory_step:
            _set_memory(job, json.loads(listed[names.MEMORY_ANNOTATION])[record.memory_step])
    except LookupError:
        raise KineticError(f"The record of {record.job_id} does not match its Job.") from None
    image_digests.pin(job, image_digests.kept_by(previous, pods))
    metadata, spec = job["metadata"], job["spec"]
    metadata["name"] = names.job(record)
    for labels in (metadata["labels"], spec["template"]["metadata"]["labels"]):
        labels[names.ATTEMPT_LABEL] = str(record.attempt)
    if deadline := previous["spec"].get("activeDeadlineSeconds"):
        spec["activeDeadlineSeconds"] = max(1, round(deadline - seconds_used))
    return job


def _copy_of(previous: Manifest) -> Manifest:
    spec, metadata = copy.deepcopy(previous["spec"]), previous["metadata"]
    annotations = dict(metadata.get("annotations", {}))
    del spec["selector"]
    if template := annotations.get(names.TEMPLATE_ANNOTATION):
        spec["template"] = json.loads(template)
    for generated in ("controller-uid", "job-name"):
        spec["template"]["metadata"]["labels"].pop(generated, None)
        spec["template"]["metadata"]["labels"].pop(f"batch.kubernetes.io/{generated}", None)
    spec["suspend"] = queue_of(previous) is not None
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"labels": dict(metadata["labels"]), "annotations": annotations},
        "spec": spec,
    }


def _of_choice(previous: Manifest, index: int) -> Manifest:
    """Return another choice's Job. It is held, as the previous choice's pods may be pending."""
    choices = previous["metadata"]["annotations"][names.CHOICES_ANNOTATION]
    job: Manifest = json.loads(choices)[index]
    job["metadata"]["annotations"] |= {
        names.CHOICES_ANNOTATION: choices,
        names.HOLD_ANNOTATION: names.FOR_PREVIOUS_CHOICE,
    }
    return job


def _set_memory(job: Manifest, size: str) -> None:
    container = main_container(job["spec"]["template"])
    for kind in ("requests", "limits"):
        container.setdefault("resources", {}).setdefault(kind, {})["memory"] = size
