"""Tasks under a real scheduler and triggerer."""

import json
import re
import sqlite3
from contextlib import closing
from importlib.metadata import version

import pytest
from airflow import sdk

from airflow_provider_kinetic.core.config.connection import FIELDS
from airflow_provider_kinetic.hooks import KineticHook
from dev.runs import Run
from tests.jobs import bytes_under


def xcoms(run):
    entries = run.stack.request("GET", f"{run.path}/taskInstances/~/xcomEntries")["xcom_entries"]
    places = [(entry["task_id"], entry["key"], entry["map_index"]) for entry in entries]
    return {place: run.xcom(*place) for place in places if not place[1].startswith("_")}


def test_xcoms_and_events_are_those_of_a_plain_task(airflow):
    runs = [Run.trigger(airflow, f"parity_{mode}") for mode in ("plain", "blocking", "deferred")]
    assert [run.wait() for run in runs] == ["success"] * 3
    plain, blocking, deferred = map(xcoms, runs)
    assert plain["renamed", "return_value", -1] == [130, "hello world"]
    assert plain["split", "rates", -1] == [1, 2]
    assert plain == blocking == deferred
    for run in runs:
        events = airflow.request("GET", "/assets/events", source_dag_id=run.dag_id)["asset_events"]
        (extra,) = [event["extra"] for event in events if event["source_task_id"] == "split"]
        assert extra.get("value") == (
            None if run is runs[0] else plain["split", "return_value", -1]
        )
        was_deferred = any("DEFERRED" in entry["event"] for entry in run.log("split"))
        assert was_deferred == run.dag_id.endswith("deferred")


def test_next_task_gets_the_types_that_it_gets_from_a_plain_task(airflow):
    plain, kinetic = runs = [Run.trigger(airflow, f"types_{mode}") for mode in ("plain", "kinetic")]
    assert [run.wait() for run in runs] == ["success"] * 2
    assert "[Decimal('9.5'), Decimal('10.25'), Decimal('3')]" in plain.xcom("show")
    assert kinetic.xcom("show") == plain.xcom("show")
    for index in (0, 1):
        assert kinetic.xcom("show_each", map_index=index) == plain.xcom(
            "show_each", map_index=index
        )
    (event,) = airflow.request("GET", "/assets/events", source_dag_id=kinetic.dag_id)[
        "asset_events"
    ]
    value = event["extra"]["value"]
    assert (value["costs"], value["point"]) == (["9.5", "10.25", "3"], [1, 2])


def test_set_of_values_that_a_plain_task_could_not_return_is_mapped_over(airflow):
    run = Run.trigger(airflow, "types_that_xcom_refuses")
    assert run.wait() == "success"
    assert [run.xcom("as_text", map_index=index) for index in range(4)] == [
        ["str", "NaN"],
        ["str", "0001-01-01T00:00:00"],
        ["datetime", "2026-01-02 00:00:00+05:30"],
        ["str", "03:04:00"],
    ]


def test_data_from_beside_the_dag_file_and_from_upstream(airflow, tmp_path):
    run = Run.trigger(airflow, "inputs", out=str(tmp_path))
    assert run.wait() == "success"
    assert run.xcom("write", map_index=1) == f"{tmp_path}/1/model.txt"
    assert run.xcom("read", map_index=1) == "a corpus?"
    assert run.xcom("read_all") == ["a corpus!", "a corpus?"]


def test_relative_text_of_a_file_that_a_job_rewrote_is_refused_as_data(airflow):
    run = Run.trigger(airflow, "stale_path")
    assert run.wait() == "failed"
    assert "return it as a pathlib.Path" in run.error("read")
    assert "Shards('features.py') would be read on the worker" in run.error("share")


def test_long_non_ascii_and_mapped_task_ids_get_valid_distinct_jobs(airflow):
    run = Run.trigger(airflow, "names")
    assert run.wait() == "success"
    values = xcoms(run)
    job_ids = {output_dir.rpartition("/")[2] for output_dir, _ in values.values()}
    assert len(job_ids) == 6
    assert all(re.fullmatch("job-[0-9a-f]{16}", job_id) for job_id in job_ids)
    assert values["sweep", "return_value", 0][1].endswith("device_count=4")


def test_secrets_reach_the_job_and_nothing_else(airflow):
    airflow.request("POST", "/variables", {"key": "plain_name", "value": "variable-0123"})
    airflow.request("POST", "/variables", {"key": "hub_token", "value": "hub.(token)-0123"})
    connection = {"connection_id": "kaggle", "conn_type": "generic", "login": "login-0123"}
    airflow.request("POST", "/connections", {**connection, "extra": '{"region": "extra-0123"}'})
    run = Run.trigger(airflow, "secrets")
    assert run.wait() == "failed"
    assert f"*** *** *** *** {run.run_id} 46" in run.job_lines("leak")
    assert "with *** 21" in run.job_lines("leak")
    assert run.error("leak").startswith("RemoteError: PermissionError: ***\n")
    stored = bytes_under(airflow.home / "kinetic")
    assert b"def leak" in stored
    assert b"(token)-0123" not in stored
    with closing(sqlite3.connect(airflow.home / "airflow.db")) as database:
        rows = [
            row
            for row in database.iterdump()
            if not re.match(r'.*?"(variable|connection|log)"', row)
        ]
    everything = json.dumps([run.log("leak"), run.task("leak"), rows])
    assert not re.findall("(?:variable|login|extra|captured|token.)-0123", everything)


def test_secrets_backend_that_is_down_fails_the_try_and_runs_nothing_on_the_worker(airflow):
    (outage := airflow.home / "vault is down").touch()
    try:
        run = Run.trigger(airflow, "outage")
        assert run.wait() == "failed"
    finally:
        outage.unlink()
    for task_id in ("default_connection", "named_connection", "variable", "password"):
        assert "cannot be read (Vault raised ConnectionError)" in run.error(task_id)
        assert (run.task(task_id)["try_number"], run.job_lines(task_id)) == (2, [])


@pytest.fixture(scope="module")
def failures(airflow):
    run = Run.trigger(airflow, "failures")
    assert run.wait() == "failed"
    return run


def test_retry_keeps_the_job_id_and_the_first_error_is_readable(failures):
    assert failures.task("flaky")["try_number"] == 2
    error = failures.error("flaky")
    assert error.startswith("RemoteError: ValueError: bad batch\n")
    assert 'raise ValueError("bad batch")' in error
    assert failures.lines_from_start("flaky")[0].endswith(failures.xcom("flaky"))


@pytest.mark.parametrize(
    ("task_id", "expected"),
    [
        ("unholdable", "PackagingError: result is of type object"),
        ("no_data", "ConfigurationError: Data.* does not exist"),
        ("no_connection", "ConfigurationError: There is no connection 'absent'; check its"),
        ("no_accelerator", "ConfigurationError: gpu-l4 needs a connection.*connections add"),
        ("rendered_wrong", "ConfigurationError: .*did you mean 'gpu-l4'"),
        ("no_secret", "ConfigurationError: .*names no Variable"),
        ("mapped_wrong", "ConfigurationError: .*did you mean 'gpu-l4'"),
    ],
)
def test_error_that_no_retry_can_cure_is_not_retried(failures, task_id, expected):
    map_index = 0 if task_id.startswith("mapped") else -1
    assert re.match(expected, failures.error(task_id, map_index=map_index))
    (instance,) = failures.tasks(task_id)
    assert (instance["state"], instance["try_number"]) == ("failed", 1)


@pytest.mark.skipif(not hasattr(sdk, "RetryRule"), reason="Policies came with Airflow 3.3")
def test_retry_policy_of_the_example_tells_errors_apart(failures):
    assert failures.error("not_worth_a_retry").startswith("RemoteError: ZeroDivisionError")
    assert failures.task("not_worth_a_retry")["try_number"] == 1


@pytest.mark.skipif(not hasattr(sdk, "LoopDecision"), reason="Loops came with Airflow 3.4")
def test_retry_in_a_loop_returns_the_value_of_its_own_pass(airflow, tmp_path):
    run = Run.trigger(airflow, "looping", file=str(tmp_path / "values"))
    assert run.wait() == "success"
    assert (tmp_path / "values").read_text().split() == ["1", "2", "3"]


@pytest.mark.skipif(not hasattr(sdk, "LoopDecision"), reason="RESCHEDULE came with Airflow 3.4")
def test_rescheduled_task_resumes_its_job_within_one_try(airflow):
    run = Run.trigger(airflow, "rescheduled")
    assert run.wait() == "success"
    assert (run.xcom("resume"), run.task("resume")["try_number"]) == ("from the commit", 1)
    assert [each["state"] for each in run.tab("resume")["attempts"]] == ["failed", "success"]


def test_connection_form_has_our_fields_and_hides_the_standard_ones(airflow):
    forms = airflow.request("GET", "/ui/connections/hook_meta")
    (form,) = (form for form in forms if form["connection_type"] == "kinetic")
    # Airflow 3.1 has no field for an object.
    objects = {"env", "pod_override", "cache_volume", "prices"}
    without = objects if version("apache-airflow").startswith("3.1.") else set()
    assert set(form["extra_fields"]) == set(FIELDS) - without
    standard = form["standard_fields"].items()
    hidden = {name.removeprefix("url_") for name, field in standard if field and field["hidden"]}
    assert hidden == set(KineticHook.get_ui_field_behaviour()["hidden_fields"])
