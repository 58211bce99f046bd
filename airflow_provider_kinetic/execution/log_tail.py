"""Repeats the end of a job's log in the worker that resumes its task.

What a triggerer logged may never be read: CloudWatch's handler skips it, and the others upload it
only when the trigger ends, so it goes with the triggerer's disk. The worker cannot tell.
"""

from __future__ import annotations

from typing import Any

from airflow_provider_kinetic.airflow_support.task_log import escape_group_markers
from airflow_provider_kinetic.core import queries
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.monitor import progress
from airflow_provider_kinetic.core.monitor.job import Job
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord

_LINES_PER_HOST = 20
_MAX_HOSTS = 4


def log(task_log: Any, job: Job, record: JobRecord) -> None:
    """Log where the stored log is, and its last lines in a folded group."""
    lines: list[str] = []
    hosts = list(range(record.hosts))
    if record.shards:  # The workers that stayed longest saw how the job ended.
        states = run_blocking(progress.workers(job.files, record.attempt))
        hosts = sorted(states, key=lambda number: -states[number].saved_at)
    hosts = sorted(hosts[:_MAX_HOSTS])
    queries.tail(job, record, hosts, _LINES_PER_HOST, lines.append)
    if not lines:
        return
    uri = f"{job.files.store.uri}/{job.files.log_prefix(record.attempt, hosts[0])}"
    task_log.info("The Kinetic tab has the job's whole log, which is stored in %s", uri)
    task_log.info("::group::The stored log's last lines")
    for line in lines:
        task_log.info("%s", escape_group_markers(line))
    task_log.info("::endgroup::")
