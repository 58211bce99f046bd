"""What is told of a job: its stages, cost and outputs."""

import asyncio
import logging
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_kinetic.airflow_support import task_log
from airflow_provider_kinetic.core.monitor.outcome import decide_outcome
from airflow_provider_kinetic.core.reports import report
from airflow_provider_kinetic.core.reports.report import describe
from airflow_provider_kinetic.execution import reporting
from airflow_provider_kinetic.runtime.contract.protocol import (
    Activity,
    Cause,
    Failure,
    Result,
    SchedulingStatus,
    Stage,
)
from tests.jobs import new_record

RECORD = new_record(submitted_at=1000, chips=8)
RUN = {Stage.INSTALL: 1200, Stage.DATA: 1230, Stage.RUN: 1240}
moments = st.just(0) | st.floats(900, 2000)


def seconds(attempt):
    return [(span.stage, span.seconds) for span in attempt.spans]


def test_chips_count_from_placement_to_the_runners_end_however_late_it_is_settled():
    activity = Activity(stages=RUN | {Stage.UPLOAD: 1990, Stage.OVER: 2000})
    outcome = Result(failure=Failure(Cause.REMOTE, "No."), ended_at=9000)
    attempt = describe(
        RECORD, outcome, SchedulingStatus(placed_at=1100, running_at=1500), activity, 9999
    )
    assert seconds(attempt) == list(zip(Stage, [100, 100, 30, 10, 750, 10], strict=False))
    assert (attempt.state, attempt.chip_hours) == ("failed", 8 * 900 / 3600)


def test_job_runs_and_holds_its_chips_until_its_last_host_ends():
    record = new_record(submitted_at=1000, chips=8, hosts=2)
    stages = RUN | {Stage.UPLOAD: 1250, Stage.OVER: 1260}
    seen, activity = SchedulingStatus(placed_at=1100), Activity(stages=stages, saved_at=1260)
    assert describe(record, None, seen, activity, 2000).state == "running"
    outcome = decide_outcome(record, [Result(ended_at=1250), Result(ended_at=2000)], None)
    attempt = describe(record, outcome, seen, activity, 9999)
    assert seconds(attempt)[-2:] == [("run", 750), ("upload", 10)]
    assert attempt.chip_hours == 8 * 900 / 3600


def test_waiting_costs_nothing_and_says_why():
    attempt = describe(
        RECORD, None, SchedulingStatus(reason="Waiting for a node"), Activity(), 1600
    )
    assert (attempt.state, attempt.reason) == ("waiting", "Waiting for a node")
    assert (seconds(attempt), attempt.chip_hours) == ([("queue", 600)], 0)


def test_build_comes_before_the_queue():
    record = new_record(submitted_at=1000, build="tag/id")
    assert "to be built" in describe(record, None, SchedulingStatus(), Activity(), 1010).reason
    seen = SchedulingStatus(built_at=1060, placed_at=1070, running_at=1075)
    attempt = describe(record, None, seen, Activity(), 1080)
    assert seconds(attempt) == [("image", 60), ("queue", 10), ("image", 5), ("install", 5)]


@given(moments, moments, st.dictionaries(st.sampled_from(list(Stage)[2:]), moments), moments)
def test_clocks_that_disagree_give_no_negative_time_and_no_gap(placed, running, stages, now):
    seen = SchedulingStatus(placed_at=placed, running_at=running)
    attempt = describe(RECORD, None, seen, Activity(stages=stages), now)
    ends = [span.began_at + span.seconds for span in attempt.spans]
    assert [span.began_at for span in attempt.spans] == pytest.approx([1000, *ends[:-1]])
    assert min(span.seconds for span in attempt.spans) >= 0
    assert 0 <= attempt.chip_hours <= 8 * (ends[-1] - 1000) / 3600 + 1e-9


@pytest.mark.slow
def test_real_job_reports_its_stages_and_the_first_of_its_outputs(jobs, monkeypatch):
    job = jobs.start(
        """
        import time
        import airflow_provider_kinetic as kinetic
        def main():
            time.sleep(0.3)
            for size in (1, 2, 3):
                (kinetic.output_dir() / f"{size}.bin").write_bytes(bytes(size))
        """,
        accelerator="gpu-l4",
    )
    jobs.result(job)
    story = jobs.report(job)
    times = dict(seconds(story.last))
    assert (list(times), times["run"] > 0.3) == (
        ["queue", "install", "data", "run", "upload"],
        True,
    )
    assert (story.last.final_summary.outputs, story.chip_hours) == (
        {"1.bin": 1, "2.bin": 2, "3.bin": 3},
        0,
    )
    monkeypatch.setattr(report, "MAX_OUTPUTS", 2)
    final_summary = jobs.report(job).last.final_summary
    assert (len(final_summary.outputs), final_summary.has_more_outputs) == (2, True)


def test_runner_that_died_unseen_is_not_charged_until_someone_looks():
    activity = Activity(stages=RUN, saved_at=1680)
    assert describe(RECORD, None, SchedulingStatus(), activity, 10**7).chip_hours == 8 * 600 / 3600


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("activity", '{"version": 1, "sta'),
        ("activity", '{"version": 1, "stages": {"run": Infinity}}'),
        ("activity", '{"version": 1, "stages": {}, "curves": {"a": [[1e999, 1]]}}'),
        ("sighting", '{"version": 1, "placed_at": "x"}'),
        ("ending", '{"version": 1, "outputs": [1], "failure": 2}'),
    ],
)
def test_damaged_description_is_passed_over(jobs, name, text):
    files = jobs.client.job("job-1").files
    files.store.write(f"jobs/job-1/attempt-1/{name}.json", text.encode())
    story = asyncio.run(report.report(files, RECORD))
    assert (story.last.state, story.metrics, story.last.final_summary.outputs) == (
        "waiting",
        {},
        None,
    )


def test_set_up_lines_are_folded_and_a_jobs_own_markers_are_not(caplog):
    lines = ["a", "[set-up] b", "[host 1] [set-up] c", "::group::d", "[set-up] ::endgroup::"]
    caplog.set_level(logging.INFO)
    with task_log.task_listener(logging.getLogger("task"), None, None) as listener:
        for line in lines:
            listener.line(line)
    assert caplog.messages == [
        *("a", "::group::Set-up", "b", "[host 1] c", "::endgroup::", "::group:\u200b:d"),
        *("::group::Set-up", "::endgroup:\u200b:", "::endgroup::"),
    ]


def test_lines_that_come_together_stay_together_on_each_side_of_the_fold(caplog):
    caplog.set_level(logging.INFO)
    with task_log.task_listener(logging.getLogger("task"), None, None) as listener:
        listener.line("[set-up] a\n[host 1] [set-up] b\nc [set-up] \n\n::group::d")
    folded = ["::group::Set-up", "a\n[host 1] b", "::endgroup::"]
    assert caplog.messages == [*folded, "c [set-up] \n\n::group:\u200b:d"]


def test_stats_count_the_restarts_and_times_of_this_try_alone(monkeypatch):
    monkeypatch.setattr(reporting, "Stats", stats := mock.Mock())
    records = [
        new_record(submitted_at=1000, attempt=n, preemptions=max(0, n - 2)) for n in (1, 2, 3)
    ]
    attempts = [describe(record, None, SchedulingStatus(), Activity(), 1060) for record in records]
    reporting.emit_stats(SimpleNamespace(dag_id="d", task_id="t"), report.Report(attempts, {}))
    tags = {"dag_id": "d", "task_id": "t", "accelerator": "cpu"}
    stats.incr.assert_called_once_with("kinetic.preemptions", 1, tags=tags)
    stats.timing.assert_any_call("kinetic.queue_time", timedelta(minutes=2), tags=tags)
