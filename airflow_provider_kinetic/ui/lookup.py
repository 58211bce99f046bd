"""Finds a task instance's job for the tab. It runs in Airflow's API server."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from airflow.utils.state import State
from sqlalchemy import select

from airflow_provider_kinetic.airflow_support import connections
from airflow_provider_kinetic.airflow_support.credentials import cached_client
from airflow_provider_kinetic.airflow_support.job_pointer import POINTER_KEY, JobPointer
from airflow_provider_kinetic.core.aio import run_blocking
from airflow_provider_kinetic.core.config.identity import JOB_ID
from airflow_provider_kinetic.core.monitor.report import Report, report
from airflow_provider_kinetic.exceptions import KineticError
from airflow_provider_kinetic.ui.presentation import present

_OPERATORS = ("KineticOperator", "KineticCommandOperator", "_KineticDecoratedOperator")


class TaskKey(NamedTuple):
    """Identifies a task instance."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int


def view(key: TaskKey) -> dict[str, Any]:
    """Return the tab's JSON: the task's job, or a notice that explains why there is none."""
    with create_session() as session:
        columns = TaskInstance.operator, TaskInstance.state
        task = session.execute(select(*columns).filter_by(**key._asdict())).first()
        xcom = session.scalar(select(XComModel.value).filter_by(**key._asdict(), key=POINTER_KEY))
    if task is None:
        return _notice("There is no such task instance. Of a mapped task, choose one instance.")
    is_live = task.state not in State.finished
    if xcom is None and task.operator not in _OPERATORS:
        return _notice("This task does not run on Kinetic, so there is nothing to show here.")
    try:
        if xcom is not None and (job_report := _report(key, xcom)):
            return {"is_live": is_live, "job": present(job_report, is_live)}
    except KineticError as error:
        return _notice(f"The job cannot be shown for now. {error}", is_live=True)
    if is_live:
        return _notice("This task has not submitted its job yet.", is_live=True)
    return _notice(
        "There is no job to show: the task ended before it submitted one, or the API server does "
        "not find the job's files in the connection's store. The task's log says which job ran."
    )


def _notice(text: str, *, is_live: bool = False) -> dict[str, Any]:
    return {"is_live": is_live, "notice": text}


def _report(key: TaskKey, xcom: object) -> Report | None:
    """Return the report of the job that the XCom points to, or None if the task has no such job."""
    pointer = JobPointer.from_xcom(xcom)
    if not re.fullmatch(JOB_ID, pointer.job_id):
        return None
    conn = connections.read(pointer.conn_id, pointer.overrides)
    files = cached_client(conn.site).job(pointer.job_id).files
    record = files.latest_record()
    # An edited pointer must not show the job of a DAG that this user may not see.
    owner = {name: str(part) for name, part in key._asdict().items()}
    if record is None or not owner.items() <= record.owner.items():
        return None
    return run_blocking(report(files, record))
