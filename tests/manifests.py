"""Submissions, and the cluster's objects, for tests that need no cluster."""

import dataclasses
from pathlib import Path

from airflow_provider_kinetic.core.backends.base import Submission
from airflow_provider_kinetic.core.backends.kubernetes.pods import Pod
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.env_vars import JobVariables
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.runtime.contract.protocol import Launch
from tests.jobs import new_record

GKE = {"target": "gke", "project": "my-project", "zone": "us-central1-a", "cluster": "mine"}


def submission(**options):
    checked = JobOptions(**options)
    blank = dict.fromkeys(field.name for field in dataclasses.fields(Launch))
    return Submission(
        record=new_record(hosts=checked.hardware.hosts, submitted_at=0, owner={"task_id": "训练"}),
        launch=Launch(**{**blank, "deadline": 3600}),
        image="python:3.11-slim",
        options=checked,
        conn=ConnectionConfig.from_fields("test", GKE, Path()),
        variables=JobVariables(from_cluster={"TOKEN": ("mine", "key")}),
    )


JOB = {"metadata": {"name": "job"}, "spec": {}}


def pod(state=None, deleted=False, **status):
    statuses = [{"name": "base", "state": state}] if state else []
    metadata = {"name": "pod", **({"deletionTimestamp": "2026-01-01T00:00:30Z"} if deleted else {})}
    spec = {"containers": [{"name": "base", "image": "image"}]}
    return Pod(
        {"metadata": metadata, "spec": spec, "status": {"containerStatuses": statuses, **status}}
    )


def unplaced(message):
    return pod(conditions=[{"type": "PodScheduled", "status": "False", "message": message}])
