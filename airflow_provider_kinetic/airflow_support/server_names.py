"""The private names of Airflow's servers that the sweeper, the tab and the commands use.

Each is imported when it is asked for. So one that has gone raises ``ImportError``, and turns off
only what needs it. No task imports this module.
"""

from __future__ import annotations

import importlib
from typing import Any

from airflow_provider_kinetic.airflow_support.moved_names import conf

# Each name's module.
MODULES = {
    "AssetEvent": "airflow.models.asset",
    "AssetModel": "airflow.models.asset",
    "Connection": "airflow.models.connection",
    "DagModel": "airflow.models.dag",
    "DagRun": "airflow.models.dagrun",
    "Pool": "airflow.models.pool",
    "State": "airflow.utils.state",
    "TaskInstance": "airflow.models.taskinstance",
    "Variable": "airflow.models.variable",
    "XComModel": "airflow.models.xcom",
    "create_session": "airflow.utils.session",
    "get_auth_manager": "airflow.api_fastapi.app",
    "get_user": "airflow.api_fastapi.core_api.security",
    "requires_access_dag": "airflow.api_fastapi.core_api.security",
}
# The job_type of the component that a listener is given in a triggerer.
TRIGGERER_JOB = "TriggererJob"
# Without these options on a query, Airflow 3.4 hides the rows of earlier tries, and so the XComs of
# a task that was cleared. Older versions ignore them.
ALL_TRIES: dict[str, Any] = {"include_all_attempts": True}


def __getattr__(name: str) -> Any:
    if name not in MODULES:
        raise AttributeError(name)
    try:
        return getattr(importlib.import_module(MODULES[name]), name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"This Airflow has no {MODULES[name]}.{name}; upgrade airflow-provider-kinetic."
        ) from error


def earlier_tries(key: dict[str, Any]) -> Any:
    """Return the query for the number, id and state of a task instance's earlier tries."""
    from sqlalchemy import select

    ti = __getattr__("TaskInstance")
    if hasattr(ti, "working_set"):  # Airflow 3.4 keeps them in the same table.
        query = select(ti.try_number, ti.id, ti.state).where(ti.working_set.is_(None))
        return query.filter_by(**key).execution_options(**ALL_TRIES)
    from airflow.models.taskinstancehistory import TaskInstanceHistory

    past = TaskInstanceHistory
    return select(past.try_number, past.task_instance_id, past.state).filter_by(**key)


def team_of(dag_id: str) -> str | None:
    """Return the team that owns a DAG, under ``[core] multi_team``."""
    if not conf.getboolean("core", "multi_team", fallback=False):
        return None
    team: str | None = __getattr__("DagModel").get_team_name(dag_id)
    return team
