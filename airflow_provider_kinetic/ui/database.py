"""The tab's queries of Airflow's database. They run in the API server."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import select, tuple_

from airflow_provider_kinetic.airflow_support.job_pointer import (
    ERROR_KEY,
    POINTER_KEY,
    ErrorPointer,
    JobPointer,
)
from airflow_provider_kinetic.airflow_support.server_names import (
    ALL_TRIES,
    DagModel,
    DagRun,
    TaskInstance,
    XComModel,
    create_session,
    earlier_tries,
)
from airflow_provider_kinetic.provider_info import JOB_OPERATORS


class TaskKey(NamedTuple):
    """Identifies a task instance."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int


class TaskTry(NamedTuple):
    """One try of a task instance, with Airflow's id and state for it."""

    number: int
    id: str
    state: str | None


@dataclass(frozen=True)
class Task:
    """A task instance, with the XComs of the last try that started."""

    key: TaskKey
    state: str | None
    is_kinetic: bool
    is_paused: bool
    # Oldest first. A cleared task has no try of its own until it is scheduled again.
    tries: list[TaskTry]
    pointer: JobPointer | None
    error: ErrorPointer | None


class Peer(NamedTuple):
    """A task instance to compare with others. Its run may not have it."""

    key: TaskKey
    # Its run's date, in seconds since the epoch, if it is compared with other runs.
    run_after: float | None = None


def task(key: TaskKey) -> Task | None:
    ti, xcom, where = TaskInstance, XComModel, key._asdict()
    with create_session() as session:
        columns = ti.try_number, ti.id, ti.state, ti.operator
        if (row := session.execute(select(*columns).filter_by(**where)).first()) is None:
            return None
        # In these states, the row already stands for a try that has not begun.
        current = [] if row.state in (None, "up_for_retry") else [row[:3]]
        tries = {
            number: TaskTry(number, str(try_id), state)
            for number, try_id, state in [*current, *session.execute(earlier_tries(where))]
            if number > 0
        }
        saved = select(xcom.key, xcom.value).filter_by(**where).order_by(xcom.timestamp)
        saved = saved.where(xcom.key.in_([POINTER_KEY, ERROR_KEY]))
        rows = session.execute(saved, execution_options=ALL_TRIES)
        xcoms: dict[str, Any] = {each.key: each.value for each in rows}
        is_paused = session.scalar(select(DagModel.is_paused).filter_by(dag_id=key.dag_id))
    return Task(
        key,
        row.state,
        is_kinetic=bool(xcoms) or row.operator in JOB_OPERATORS,
        is_paused=bool(is_paused),
        tries=sorted(tries.values()),
        pointer=JobPointer.from_xcom(xcoms[POINTER_KEY]) if POINTER_KEY in xcoms else None,
        error=ErrorPointer.from_xcom(xcoms[ERROR_KEY]) if ERROR_KEY in xcoms else None,
    )


def mapped_instances(key: TaskKey, limit: int) -> list[Peer]:
    """Return the first instances of a mapped task."""
    query = select(TaskInstance.map_index).distinct().order_by(TaskInstance.map_index)
    query = query.filter_by(dag_id=key.dag_id, run_id=key.run_id, task_id=key.task_id)
    with create_session() as session:
        return [Peer(key._replace(map_index=each)) for each in session.scalars(query.limit(limit))]


def recent_runs(key: TaskKey, limit: int) -> list[Peer]:
    """Return the task's instance in each of the latest DAG runs, newest first."""
    query = select(DagRun.run_id, DagRun.run_after).filter_by(dag_id=key.dag_id)
    query = query.order_by(DagRun.run_after.desc(), DagRun.id.desc()).limit(limit)
    with create_session() as session:
        runs = session.execute(query)
        return [Peer(key._replace(run_id=run_id), at.timestamp()) for run_id, at in runs]


def previous_run(key: TaskKey) -> TaskKey | None:
    """Return the task's instance in the latest earlier DAG run in which it has a job."""
    own = select(DagRun.run_after, DagRun.id).filter_by(dag_id=key.dag_id, run_id=key.run_id)
    is_its_run = (DagRun.dag_id == XComModel.dag_id) & (DagRun.run_id == XComModel.run_id)
    query = select(XComModel.run_id).filter_by(
        dag_id=key.dag_id, task_id=key.task_id, map_index=key.map_index, key=POINTER_KEY
    )
    query = query.join(DagRun, is_its_run).order_by(DagRun.run_after.desc(), DagRun.id.desc())
    with create_session() as session:
        if (place := session.execute(own).first()) is None:
            return None
        is_earlier = tuple_(DagRun.run_after, DagRun.id) < tuple(place)
        run_id = session.scalar(query.where(is_earlier).limit(1))
    return key._replace(run_id=run_id) if run_id else None
