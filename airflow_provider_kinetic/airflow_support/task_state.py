"""Checks with Airflow whether a task instance still needs its job."""

from typing import Any

# States in which a try is running or will follow, and will either use the job or stop it.
_STATES_THAT_KEEP_A_JOB = ("running", "deferred", "up_for_retry")


def is_abandoned(ti: Any) -> bool:
    """Return whether the task was cleared, marked as finished or deleted.

    Being killed does not prove that: Airflow also kills tasks and triggers when their own process
    shuts down or stalls, and the job must survive those. Only the task's state is reliable.
    """
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    mapped = ti.map_index is not None and ti.map_index >= 0
    states = RuntimeTaskInstance.get_task_states(
        dag_id=ti.dag_id,
        run_ids=[ti.run_id],
        task_ids=[ti.task_id],
        map_index=ti.map_index if mapped else None,
    )
    return not any(state in _STATES_THAT_KEEP_A_JOB for state in states.get(ti.run_id, {}).values())
