"""Writes what a cluster's jobs leave in a store, for tests that need many jobs or old ones."""

import time

from airflow_provider_kinetic.runtime.contract.protocol import (
    Activity,
    RecordedSite,
    Result,
    SchedulingStatus,
    Stage,
    Timesheet,
)
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from tests.jobs import new_record

HOUR, DAY = 3600, 86400
# Of each job's paid time, the seconds before its function starts.
SET_UP = 360


def store_job(store, number, began, ended=None, *, failure=None, is_indexed=True, **fields):
    """Store an attempt on one L4 that held its node between two times, or still does.

    Without `is_indexed`, it is as the releases that kept no index left it.
    """
    files = JobFiles(store, f"job-{number:016x}")
    usual = {"accelerator": "gpu-l4", "chips": 1, "owner": {"dag_id": "a", "task_id": "train"}}
    place = {"job_id": files.job_id, "location": RecordedSite(target="kubernetes")}
    place["output_uri"] = files.default_output_uri
    record = new_record(submitted_at=began - 60, **place, **usual | fields)
    attempt, outcome = record.attempt, Result(value=None, failure=failure, ended_at=ended or 0)
    if is_indexed:
        files.write_record(record)
    else:
        store.write(f"{files.prefix}/attempts/{attempt:06}.json", record.to_json())
    stages = {Stage.INSTALL: began, Stage.RUN: began + SET_UP}
    stages |= {Stage.OVER: ended} if ended else {}
    activity = Activity(stages=stages, timesheet=Timesheet(), saved_at=ended or time.time())
    store.write(files.activity_key(attempt), activity.to_json())
    if not ended:
        files.write_scheduling_status(attempt, SchedulingStatus(placed_at=began, running_at=began))
    elif is_indexed:
        files.settle(attempt, outcome)
    else:
        store.write(files.outcome_key(attempt), outcome.to_json())
    return files
