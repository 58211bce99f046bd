"""What Airflow's database says of the tasks that have submitted jobs."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from airflow.utils.state import State
from sqlalchemy import or_, select

from airflow_provider_kinetic.airflow_support.job_pointer import POINTER_KEY, JobPointer
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument


class TaskKey(NamedTuple):
    """A task instance."""

    dag_id: str
    run_id: str
    task_id: str
    # Its map index or, in a loop, its region.
    position: str

    @classmethod
    def of(cls, owner: dict[str, str]) -> TaskKey:
        position = owner.get("region") or owner.get("map_index", "")
        dag_id, run_id, task_id = (owner.get(name, "") for name in ("dag_id", "run_id", "task_id"))
        return cls(dag_id, run_id, task_id, position)


class Claim(NamedTuple):
    """A task's word that a job is its own."""

    task: TaskKey
    pointer: JobPointer
    saved_at: datetime


def claims_since(moment: datetime) -> list[Claim]:
    """Return the oldest first."""
    xcom, claims = XComModel, []
    columns = xcom.dag_id, xcom.run_id, xcom.task_id, xcom.map_index, xcom.value, xcom.timestamp
    query = select(*columns).where(xcom.key == POINTER_KEY, xcom.timestamp > moment)
    with create_session() as session:
        for dag_id, run_id, task_id, map_index, value, saved_at in session.execute(query):
            with suppress(UnreadableDocument):  # Users can edit an XCom.
                pointer = JobPointer.from_xcom(value)
                task = TaskKey(dag_id, run_id, task_id, pointer.region or str(map_index))
                claims.append(Claim(task, pointer, saved_at))
    return sorted(claims, key=lambda claim: claim.saved_at)


def unfinished_tasks(dag_ids: Collection[str]) -> dict[TaskKey, int]:
    """Return the ``max_tries`` of each task instance that runs or may run again."""
    ti, found = TaskInstance, {}
    states = [state for state in State.unfinished if state is not None]
    columns: list[Any] = [ti.dag_id, ti.run_id, ti.task_id, ti.map_index, ti.max_tries]
    if hasattr(ti, "region_id"):  # Airflow 3.4, whose map_index is the index in the region.
        columns.append(ti.region_id)
    query = select(*columns).where(
        ti.dag_id.in_(dag_ids), or_(ti.state.is_(None), ti.state.in_(states))
    )
    with create_session() as session:
        for dag_id, run_id, task_id, index, max_tries, *region in session.execute(query):
            for position in (str(index), *(f"{each}/{index}" for each in region)):
                found[TaskKey(dag_id, run_id, task_id, position)] = max_tries
    return found
