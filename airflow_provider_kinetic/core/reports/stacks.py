"""Asks a running job, through the store, where each of its processes is."""

from __future__ import annotations

from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.monitor import progress
from airflow_provider_kinetic.core.reports.report import read_attempt
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord, Stage
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.diagnostics import survey
from airflow_provider_kinetic.runtime.diagnostics.stacks import describe


def ask(files: JobFiles, record: JobRecord) -> list[str]:
    """Return a sentence that sums the stacks up, and then their lines."""
    hosts = run_blocking(progress.live_hosts(files, record))
    replies = survey.ask(files, record.attempt, hosts, wants_stacks=True, timeout=survey.TIMEOUT)
    if not replies.answers:
        if replies.ended:
            raise KineticError(f"{record.job_id} has just ended.")
        if Stage.RUN not in run_blocking(read_attempt(files, record)).activity.stages:
            raise KineticError(f"{record.job_id} has not called its function yet; see its log.")
        raise KineticError(
            f"No host answered within {survey.TIMEOUT:g} s. The job cannot reach its store, or was "
            "submitted by an older release."
        )
    silence = min(answer.silence for answer in replies.answers.values())
    summary = f"The last progress was {silence:.0f} s ago: {describe.summary(replies)}."
    return [summary, *describe.details(replies)]
