import os
from datetime import timedelta
from pathlib import Path

from airflow import sdk
from airflow.sdk import DAG, task, task_group

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.exceptions import RemoteError


@task.kinetic(retries=1, retry_delay=timedelta(0), deferrable=True)
def train(number):
    if number == "1" and os.environ["KINETIC_ATTEMPT"] == "1":
        raise ValueError("bad batch")
    return number


@task
def note(number, params):
    with Path(params["file"]).open("a") as file:
        print(number, file=file)


@task_group
def one_pass():
    note(train("{{ ti.region_index }}"))


if hasattr(one_pass, "loop"):
    with DAG("looping"):
        one_pass.loop(max_iterations=3)

    later = sdk.RetryRule(
        RemoteError, sdk.RetryAction.RESCHEDULE, retry_delay=timedelta(seconds=8), max_reschedules=2
    )
    with DAG("rescheduled"):

        @task.kinetic(deferrable=True, retry_policy=sdk.ExceptionRetryPolicy(rules=[later]))
        def resume():
            if (saved := kinetic.output_dir() / "step").exists():
                return saved.read_text()
            saved.write_text("from the commit")
            kinetic.commit()
            raise ValueError("not now")

        resume()
