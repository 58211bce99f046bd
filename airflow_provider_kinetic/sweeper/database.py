"""The sweeper's queries of Airflow's database. Each has an index, so history costs nothing."""

from __future__ import annotations

import functools
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

from sqlalchemy import or_, select, tuple_

from airflow_provider_kinetic.airflow_support import task_state
from airflow_provider_kinetic.airflow_support.job_pointer import POINTER_KEY, JobPointer
from airflow_provider_kinetic.airflow_support.server_names import (
    ALL_TRIES,
    State,
    TaskInstance,
    XComModel,
    create_session,
    team_of,
)
from airflow_provider_kinetic.runtime.contract.documents import UnreadableDocument

# How many keys one statement looks up.
_BATCH = 500
# For this many tries, as after a long outage, one pass over the table is cheaper than lookups.
_MAX_LOOKUPS = 20_000
_UNFINISHED = [state for state in State.unfinished if state is not None]
# From Airflow 3.4, an XCom belongs to one try.
_XCOM_TRY_ID = getattr(XComModel, "task_instance_id", None)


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
    # The DAG's team, whose connections the job uses. It is not taken from the editable XCom.
    team: str | None

    def is_awaited(self, unfinished: dict[TaskKey, int]) -> bool:
        """Return whether its task still waits for the job, given ``unfinished_tasks``."""
        # Detect a clear by max_tries. A task can also have no state because its scheduler died.
        return self.task in unfinished and self.pointer.generation in (None, unfinished[self.task])


def active_since(moment: datetime) -> list[Any]:
    """Return the XCom owners of the tries that have run since ``moment``, or are about to.

    These are the tries of any operator, as a subclass of ours has a name of its own. A try's last
    heartbeat outlasts its end, and is the only time of a task instance that has an index.
    """
    ti = TaskInstance
    owners = select(*_owner_columns(ti, ti.id))
    is_active = or_(ti.state == State.RUNNING, ti.updated_at > moment)
    queries = (
        owners.where(ti.state.in_(_UNFINISHED), is_active),
        owners.where(ti.last_heartbeat_at > moment),
    )
    found: set[tuple[Any, ...]] = set()
    with create_session() as session:
        for query in queries:
            rows = session.execute(query.limit(_MAX_LOOKUPS), execution_options=ALL_TRIES)
            found.update(map(tuple, rows))
    return list(found)


def claims_of(owners: list[Any], moment: datetime) -> list[Claim]:
    """Return the claims that the tries of ``active_since`` saved after ``moment``, oldest first."""
    xcom = XComModel
    columns = xcom.dag_id, xcom.run_id, xcom.task_id, xcom.map_index, xcom.value, xcom.timestamp
    query = select(*columns).where(xcom.key == POINTER_KEY, xcom.timestamp > moment)
    rows = _look_up(query, _owner_columns(xcom, _XCOM_TRY_ID), owners)
    claims, team_of_dag = [], functools.cache(team_of)
    for dag_id, run_id, task_id, map_index, value, saved_at in rows:
        with suppress(UnreadableDocument):  # Users can edit an XCom.
            pointer = JobPointer.from_xcom(value)
            task = TaskKey(dag_id, run_id, task_id, pointer.region or str(map_index))
            claims.append(Claim(task, pointer, saved_at, team_of_dag(dag_id)))
    return sorted(claims, key=lambda claim: claim.saved_at)


def _owner_columns(model: Any, try_id: Any) -> list[Any]:
    """Return the columns by which an index finds a try's XComs."""
    if _XCOM_TRY_ID is None:
        return [model.dag_id, model.task_id, model.run_id, model.map_index]
    return [try_id]


def _look_up(query: Any, columns: list[Any], keys: list[Any]) -> list[Any]:
    """Return a query's rows whose columns have one of the keys or, for very many keys, all rows."""
    rows = []
    with create_session() as session:
        if len(keys) >= _MAX_LOOKUPS:
            return list(session.execute(query, execution_options=ALL_TRIES))
        for start in range(0, len(keys), _BATCH):
            batch = query.where(tuple_(*columns).in_(keys[start : start + _BATCH]))
            rows += session.execute(batch, execution_options=ALL_TRIES).all()
    return rows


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


def unsuccessful_since(moment: datetime, tasks: Collection[tuple[str, ...]]) -> set[Any]:
    """Return those of some DAG, run and task ids whose tasks changed lately, but not to success."""
    ti = TaskInstance
    columns = [ti.dag_id, ti.run_id, ti.task_id]
    has_not_succeeded = or_(ti.state.is_(None), ti.state != State.SUCCESS)
    query = select(*columns).where(has_not_succeeded, ti.updated_at > moment)
    return set(map(tuple, _look_up(query, columns, list(tasks))))


def unfinished_tasks(dag_ids: Collection[str]) -> dict[TaskKey, int]:
    """Return the ``max_tries`` of each task instance that is running or may run again."""
    ti = TaskInstance
    tasks = {}
    columns: list[Any] = [ti.dag_id, ti.run_id, ti.task_id, ti.map_index, ti.max_tries]
    if hasattr(ti, "region_id"):  # Airflow 3.4, whose map_index is the index in the region.
        columns.append(ti.region_id)
    is_unfinished = or_(ti.state.is_(None), ti.state.in_(_UNFINISHED))
    query = select(*columns).where(ti.dag_id.in_(dag_ids), is_unfinished)
    with create_session() as session:
        for dag_id, run_id, task_id, index, max_tries, *region in session.execute(query):
            tasks[TaskKey(dag_id, run_id, task_id, str(index))] = max_tries
            if region:
                tasks[TaskKey(dag_id, run_id, task_id, f"{region[0]}/{index}")] = max_tries
    return tasks
