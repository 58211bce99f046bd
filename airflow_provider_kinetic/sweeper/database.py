"""The sweeper's queries of Airflow's database."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from airflow.utils.state import State
from sqlalchemy import or_, select

from airflow_provider_kinetic.airflow_support import task_state
from airflow_provider_kinetic.airflow_support.job_pointer import ALL_TRIES, POINTER_KEY, JobPointer
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument


class TaskKey(NamedTuple):
    """Identifies a task instance."""

    dag_id: str
    run_id: str
    task_id: str
    # The map index or, for a task in a loop, the region.
    position: str

    @classmethod
    def of(cls, owner: dict[str, str]) -> TaskKey:
        """Return the key for the ``owner`` in a job's record."""
        position = owner.get("region") or owner.get("map_index", "")
        dag_id, run_id, task_id = (owner.get(name, "") for name in ("dag_id", "run_id", "task_id"))
        return cls(dag_id, run_id, task_id, position)


class Claim(NamedTuple):
    """An XCom in which a task instance recorded the id of its job."""

    task: TaskKey
    pointer: JobPointer
    saved_at: datetime


def claims_since(moment: datetime) -> list[Claim]:
    """Return the claims saved after ``moment``, oldest first."""
    xcom = XComModel
    claims = []
    columns = xcom.dag_id, xcom.run_id, xcom.task_id, xcom.map_index, xcom.value, xcom.timestamp
    query = select(*columns).where(xcom.key == POINTER_KEY, xcom.timestamp > moment)
    with create_session() as session:
        rows = session.execute(query, execution_options=ALL_TRIES)
        for dag_id, run_id, task_id, map_index, value, saved_at in rows:
            with suppress(UnreadableDocument):  # Users can edit an XCom.
                pointer = JobPointer.from_xcom(value)
                task = TaskKey(dag_id, run_id, task_id, pointer.region or str(map_index))
                claims.append(Claim(task, pointer, saved_at))
    return sorted(claims, key=lambda claim: claim.saved_at)


def state_of(claim: Claim) -> str | None:
    """Return the state of the task that made a claim, which is None if it was cleared since."""
    ti, task = TaskInstance, claim.task
    region, _, index = task.position.rpartition("/")
    query = select(ti.state, ti.max_tries).filter_by(
        dag_id=task.dag_id, run_id=task.run_id, task_id=task.task_id, map_index=int(index)
    )
    with create_session() as session:
        row = session.execute(query.filter_by(region_id=UUID(region)) if region else query).first()
    if row is None:
        return task_state.DELETED
    state: str | None = row.state
    return state if claim.pointer.generation in (None, row.max_tries) else None


def unsuccessful_since(moment: datetime, dag_ids: Collection[str]) -> set[tuple[str, str, str]]:
    """Return the DAG, run and task ids of the tasks that changed lately and have not succeeded."""
    ti = TaskInstance
    has_not_succeeded = or_(ti.state.is_(None), ti.state != State.SUCCESS)
    query = select(ti.dag_id, ti.run_id, ti.task_id)
    query = query.where(ti.dag_id.in_(dag_ids), has_not_succeeded, ti.updated_at > moment)
    with create_session() as session:
        return {(row.dag_id, row.run_id, row.task_id) for row in session.execute(query)}


def unfinished_tasks(dag_ids: Collection[str]) -> dict[TaskKey, int]:
    """Return the ``max_tries`` of each task instance that is running or may run again."""
    ti = TaskInstance
    tasks = {}
    states = [state for state in State.unfinished if state is not None]
    columns: list[Any] = [ti.dag_id, ti.run_id, ti.task_id, ti.map_index, ti.max_tries]
    if hasattr(ti, "region_id"):  # Airflow 3.4, whose map_index is the index in the region.
        columns.append(ti.region_id)
    is_unfinished = or_(ti.state.is_(None), ti.state.in_(states))
    query = select(*columns).where(ti.dag_id.in_(dag_ids), is_unfinished)
    with create_session() as session:
        for dag_id, run_id, task_id, index, max_tries, *region in session.execute(query):
            tasks[TaskKey(dag_id, run_id, task_id, str(index))] = max_tries
            if region:
                tasks[TaskKey(dag_id, run_id, task_id, f"{region[0]}/{index}")] = max_tries
    return tasks
