"""Names, labels and annotations of a job's Kubernetes objects.

A name is never reused for a different object, so a late delete cannot hit a newer job.
"""

from __future__ import annotations

import re

from airflow_provider_kinetic.runtime.contract.protocol import JobRecord

# The main container's name. It matches KubernetesPodOperator's, so the same pod_override works.
CONTAINER = "base"
FUSE_DRIVER = "gcsfuse.csi.storage.gke.io"
# Prefix of the input volumes' names.
DATA_VOLUME = "kinetic-data-"
CACHE_VOLUME = "kinetic-cache"

JOB_NAME_LABEL = "batch.kubernetes.io/job-name"
JOB_ID_LABEL = "job-id"
SLOT_LABEL = "kinetic/slot"
ATTEMPT_LABEL = "kinetic/attempt"
ACCELERATOR_LABEL = "kinetic/accelerator"
MANAGED_BY = {"app.kubernetes.io/managed-by": "airflow-provider-kinetic"}
HOST_ANNOTATION = "batch.kubernetes.io/job-completion-index"
# On a pod of independent workers: how many pods have had its index, and how many indexes there are.
REPLACED_ANNOTATION = "batch.kubernetes.io/job-index-failure-count"
WORKERS_ANNOTATION = "kinetic/workers"
# Each field of a record's owner is an annotation with this prefix.
OWNER_PREFIX = "kinetic/"
OWNER_FIELDS = ("dag_id", "task_id", "run_id", "map_index", "region", "script", "function")
# What a suspended Job is waiting for, and its values.
HOLD_ANNOTATION = "kinetic/held-for"
FOR_SECRET = "secret"
FOR_IMAGE = "image"
FOR_PREVIOUS_CHOICE = "previous choice"  # Only one choice may be pending at a time.
FOR_PAUSE = "pause"  # It has given up some nodes, which other jobs may now take.
# The output location. Airflow trusts only this: a pod can rewrite its record, but not its Job.
OUTPUTS_ANNOTATION = "kinetic/outputs"
# The Kueue queue. It becomes a label only on release, or Kueue would admit the Job while held.
QUEUE_ANNOTATION = "kinetic/queue"
# The original pod template. Kueue edits the Job's template, and a restart must not inherit that.
TEMPLATE_ANNOTATION = "kinetic/template"
# For a job with several accelerators: the Job of each as JSON, and the number of this Job's own.
CHOICES_ANNOTATION = "kinetic/choices"
CHOICE_ANNOTATION = "kinetic/choice"
# The memory sizes that the job may step through, as JSON.
MEMORY_ANNOTATION = "kinetic/memory-sizes"

# A pod's random suffix has no vowels, so it is never mistaken for the attempt suffix "-a2".
_JOB_NAME = re.compile(r"kinetic-job-[0-9a-f]+(-a\d+)?")


def job(record: JobRecord, attempts_back: int = 0) -> str:
    """Return the Job's name for this attempt, or for the one ``attempts_back`` before it.

    Each restart is a new attempt, and so is each retry of a failed job.
    """
    attempt = record.attempt - attempts_back
    return f"kinetic-{record.job_id}" + (f"-a{attempt}" if attempt > 1 else "")


def secret_name(record: JobRecord) -> str:
    """Return the name of the job's Secret, which its Service also has.

    Restarts reuse both, so they are named after the attempt that created them.
    """
    return job(record, attempts_back=record.restarts)


def job_of(object_name: str) -> str | None:
    """Return the Job's name given its own or a pod's name, or None for an unrelated object."""
    match = _JOB_NAME.match(object_name)
    return match.group() if match else None


def selector(labels: dict[str, str]) -> str:
    """Format labels as a ``labelSelector`` query value."""
    return ",".join(f"{name}={value}" for name, value in labels.items())
