"""What a job's objects are called. No name is ever used for two different objects."""

from __future__ import annotations

import re

from airflow_provider_kinetic.runtime.contract.protocol import JobRecord

# As in KubernetesPodOperator, so that a pod_override written for it fits.
CONTAINER = "base"
FUSE_DRIVER = "gcsfuse.csi.storage.gke.io"
DATA_VOLUME = "kinetic-data-"

JOB_NAME_LABEL = "batch.kubernetes.io/job-name"
JOB_ID_LABEL = "job-id"
SLOT_LABEL = "kinetic/slot"
ATTEMPT_LABEL = "kinetic/attempt"
MANAGED_BY = {"app.kubernetes.io/managed-by": "airflow-provider-kinetic"}
HOST_ANNOTATION = "batch.kubernetes.io/job-completion-index"
# A Job is made suspended, and held so until its Secret and then its image exist.
HOLD_ANNOTATION = "kinetic/held-for"
# Airflow writes only where this says: a pod can rewrite its record, but not its Job.
OUTPUTS_ANNOTATION = "kinetic/outputs"
# Kueue would admit a held Job, so it is told of the queue only at the release.
QUEUE_ANNOTATION = "kinetic/queue"
# Kueue writes its choices into the template, and a restart must be free of them.
TEMPLATE_ANNOTATION = "kinetic/template"

# A pod's random suffix has no vowels, so it cannot pass for an attempt's.
_JOB_NAME = re.compile(r"kinetic-job-[0-9a-f]+(-a\d+)?")


def job(record: JobRecord, attempts_back: int = 0) -> str:
    attempt = record.attempt - attempts_back
    return f"kinetic-{record.job_id}" + (f"-a{attempt}" if attempt > 1 else "")


def shared(record: JobRecord) -> str:
    """Name the Secret and the Service, which restarts take over from the attempt that made them."""
    return job(record, record.preemptions)


def job_of(object_name: str) -> str | None:
    """Return the Job to which a Job or a pod belongs, if it is one of ours."""
    match = _JOB_NAME.match(object_name)
    return match.group() if match else None


def selector(labels: dict[str, str]) -> str:
    return ",".join(f"{name}={value}" for name, value in labels.items())
