"""Commands, and what functions take over from @task."""

from datetime import timedelta

from airflow.exceptions import AirflowFailException, AirflowSkipException
from airflow.sdk import DAG, task

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.operators import KineticCommandOperator

RETRY = {"retries": 1, "retry_delay": timedelta(0)}
# Commits and fails at first, and then finds what it committed.
TWO_TRIES = """
    test -e runs/first && exit 0
    echo "$0" > runs/first
    python -c 'import airflow_provider_kinetic as kinetic; kinetic.commit()'
    echo "no luck"
    exit 7
"""

with DAG("commands", default_args=RETRY):

    @task
    def commands():
        return [["sh", "-c", TWO_TRIES, "{{ not a template }}"], "ls -l"]

    KineticCommandOperator.partial(task_id="each", outputs="runs", deferrable=True).expand(
        command=commands()
    )


def describe(earlier, params, logical_date, prev_end_date_success, **context):
    seen = [earlier, params, prev_end_date_success, context["ds"], context["run_id"]]
    return [*map(str, seen), (logical_date + timedelta(days=1)).isoformat()]


with DAG("context", params={"on": False, "rate": 0.1, "layers": [1, 2]}):
    nothing = task(task_id="nothing")(lambda: None)()
    task(task_id="plain")(describe)(nothing)
    task.kinetic(task_id="job")(describe)(kinetic.Data(nothing))


class NothingNew(AirflowSkipException):
    pass


with DAG("verdicts", default_args=RETRY):

    @task.kinetic
    def end(skips):
        raise NothingNew("no new data") if skips else AirflowFailException("bad data")

    for mode, deferrable in {"blocking": False, "deferred": True}.items():
        end.override(task_id=mode, deferrable=deferrable).expand(skips=[True, False])
