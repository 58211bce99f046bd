"""Airflow's habits inside a function: context values by name, skipping, failing, and None."""

import asyncio
import functools

import lazy_object_proxy
import pendulum
import pytest
from airflow.sdk import DAG, task

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.execution import context_values
from airflow_provider_kinetic.runtime.user import airflow_exceptions

DAY = pendulum.datetime(2026, 3, 1)
PLAIN = {"params": {"on": False}, "run_id": "r", "ds": "2026-03-01", "logical_date": DAY}
CONTEXT = {**PLAIN, "ti": object(), "var": object()}
ALL = {**PLAIN, "templates_dict": None}


def passes_through(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda first, params, *, ds=None: 0, {"params": {"on": False}, "ds": "2026-03-01"}),
        (lambda params, run_id="mine", ts=None, *task: 0, {}),
        (lambda first, **kwargs: dict(**kwargs), {}),
        (lambda first, **kwargs: kwargs.get("run_id") or kwargs.get("ti"), {"run_id": "r"}),
        (lambda first, **kwargs: (first, kwargs)[0]["ti"], {}),
        (lambda first, **kwargs: first + kwargs["run_id"], ALL),
        (lambda first, **kwargs: [kwargs["ds"] for _ in first], ALL),
        (passes_through(lambda first, **kwargs: kwargs["ds"]), ALL),
        (lambda first, **context: 0, ALL),
        (lambda ds, **context: 0, {key: ALL[key] for key in ALL if key != "ds"}),
    ],
)
def test_function_gets_what_it_asks_for_and_is_not_given(function, expected):
    assert context_values.for_function(function, 1, {}, CONTEXT) == expected


def test_argument_wins_over_the_context():
    values = context_values.for_function(lambda ds, **context: 0, 0, {"ds", "params"}, CONTEXT)
    assert values.keys() == {"run_id", "logical_date", "templates_dict"}


@pytest.mark.parametrize("value", [DAY, None])
def test_value_that_airflow_looks_up_late_arrives_as_itself(value):
    context = {"prev_end_date_success": lazy_object_proxy.Proxy(lambda: value)}
    values = context_values.for_function(lambda prev_end_date_success: 0, 0, {}, context)
    assert values["prev_end_date_success"] is value


def test_run_without_a_date_fails_on_the_worker():
    with pytest.raises(ConfigurationError, match="no logical date; take it as ds=None"):
        context_values.for_function(lambda ds: 0, 0, {}, {"run_id": "r"})


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda ti=None: 0, "'ti' .* pass an upstream task's result as an argument"),
        (lambda **kwargs: kwargs["dag_run"].conf, "'dag_run' .* take params"),
        (lambda var: 0, "SecretRef.variable"),
        (lambda conn: 0, "SecretRef.connection"),
        (lambda outlet_events: 0, "a plain @task"),
        (lambda ds, /: 0, "after the '/'"),
    ],
)
def test_value_that_cannot_travel_fails_the_parse_with_its_own_remedy(function, expected):
    with DAG("d"), pytest.raises(ConfigurationError, match=expected):
        task.kinetic(task_id="t")(function)()


@pytest.mark.slow
def test_data_of_none_is_none_and_no_volume(jobs):
    source = "import os\ndef main(*given): return given, os.path.exists('/earlier')"
    arguments = Data(None), {"a": [Data(None, fuse=True), Data("dag_file.py")]}
    given, has_volume = jobs.run(source, *arguments, volumes={"/earlier": Data(None)})
    assert given == [None, {"a": [None, str(jobs.bundle / "dag_file.py")]}]
    assert not has_volume
    assert "The job has no volume /earlier, as its Data is None" in jobs.notes


def test_none_that_a_template_made_into_text_is_explained(jobs):
    with pytest.raises(ConfigurationError, match=r"as in Data\(upstream\(\)\)"):
        jobs.prepare(len, Data("None"))


HELPER = """
    from airflow.exceptions import AirflowSkipException
    class NothingNew(AirflowSkipException): pass
    def check(): raise NothingNew("why")
"""
# Each program, and whether it skips its task and whether that may be retried.
VERDICTS = {
    "at the top": (
        "from airflow.exceptions import AirflowSkipException as Skip\n"
        "def main(): raise Skip('why')",
        (True, False),
    ),
    "through the module": (
        "import airflow.exceptions\n"
        "def main(): raise airflow.exceptions.AirflowFailException('why')",
        (False, False),
    ),
    "from the package": (
        "from airflow import exceptions\ndef main(): raise exceptions.AirflowSkipException('why')",
        (True, False),
    ),
    "inside": (
        """
        def main():
            from airflow.sdk.exceptions import AirflowException, AirflowSkipException
            try:
                raise AirflowSkipException
            except AirflowException:
                raise AirflowException("why")
        """,
        (False, True),
    ),
    "in a helper": ("import helper\ndef main(): helper.check()", (True, False)),
    "in a helper's own process": (
        """
        def main():
            import multiprocessing
            from helper import check
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(check)
        """,
        (True, False),
    ),
    "only alike in name": (
        "class AirflowSkipException(Exception): pass\n"
        "def main(): raise AirflowSkipException('why')",
        (False, True),
    ),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*airflow.exceptions")
@pytest.mark.parametrize(("source", "expected"), VERDICTS.values(), ids=VERDICTS)
def test_airflows_exceptions_work_wherever_they_are_imported(jobs, source, expected):
    jobs.write("helper.py", HELPER)
    job = jobs.start(source, requirements=[])
    failure = asyncio.run(job.wait(jobs.listener, "test", None)).failure
    assert failure.message.endswith(": why")
    assert (airflow_exceptions.is_skip(failure.types), failure.retryable) == expected
