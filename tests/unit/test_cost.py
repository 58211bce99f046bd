"""Prices, totals, and what the log's summary says of cost and resources."""

import asyncio
import json
import time

import pytest

from airflow_provider_kinetic.core.config.prices import Prices
from airflow_provider_kinetic.core.reports import resources
from airflow_provider_kinetic.core.reports.report import report
from airflow_provider_kinetic.execution import summary
from airflow_provider_kinetic.runtime.contract.protocol import (
    TOLD_TO_STOP,
    Activity,
    RecordedSite,
    Result,
    Stage,
)
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.diagnostics.usage import Reading, Recorder, Usage
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore
from tests.jobs import new_record

PRICES = {"l4": 1, "gpu-l4x8": 6, "gpu-l4:spot": 0.25, "v6e-8": 16, "cpu": 0.5, "currency": "EUR"}
HOUR, GIB = 3600, 2**30


@pytest.mark.parametrize(
    ("name", "is_spot", "per_chip"),
    [
        ("gpu-l4x4", False, 1),
        ("gpu-l4x8", False, 0.75),
        ("gpu-l4x8", True, 0.25),
        ("tpu-v6e-16", True, 2),
        ("cpu", False, 0.5),
        ("gpu-t4", False, None),
        ("gpux2", False, None),
    ],
)
def test_price_is_the_names_own_or_scaled_from_its_model(name, is_spot, per_chip):
    assert Prices.parse(PRICES).per_unit_hour(name, is_spot=is_spot) == per_chip


@pytest.mark.parametrize(
    ("prices", "problem"),
    [
        ({"gpu-l5": 1}, "did you mean 'gpu-l4'"),
        ({"gpu-l4": "0,70"}, "without quotes"),
        ({"gpu-l4": -1}, "gpu-l4 has -1"),
        ({"gpu-l4": True}, "gpu-l4 has True"),
        ({"gpu-l4": 1, "L4": 2}, "gpu-l4 has two"),
        ({"currency": 5}, "currency"),
        ("gpu-l4: 1", "write them like"),
    ],
)
def test_wrong_prices_stop_only_the_totals(prices, problem, tmp_path, kinetic_cli, monkeypatch):
    extra = {"target": "local", "store": str(tmp_path), "prices": prices}
    connection = json.dumps({"conn_type": "kinetic", "extra": extra})
    monkeypatch.setenv("AIRFLOW_CONN_KINETIC_DEFAULT", connection)
    assert problem in kinetic_cli("usage", fails=True)
    assert "No job is live" in kinetic_cli("jobs list")


def ran(root, job_id, hours_ago, hours, failure=None, target="kubernetes", **fields):
    """Store an attempt that held its nodes for some hours."""
    began = time.time() - hours_ago * HOUR
    owner = {"dag_id": "nightly", "task_id": fields.pop("task", "train")}
    record = new_record(
        job_id=job_id,
        submitted_at=began - 600,
        owner=owner,
        location=RecordedSite(target=target),
        **fields,
    )
    files, end = JobFiles(DirectoryStore(root), job_id), began + hours * HOUR
    files.write_record(record)
    stages = {Stage.INSTALL: began, Stage.RUN: began, Stage.OVER: end}
    activity = Activity(stages=stages, curves={"accuracy": [(0, 0.999969)]})
    files.store.write(files.activity_key(record.attempt), activity.to_json())
    files.settle(record.attempt, Result(failure=failure, ended_at=end))
    return files, record


def test_usage_totals_what_was_held_within_the_period(tmp_path, kinetic_cli, monkeypatch):
    extra = {"target": "local", "store": str(tmp_path), "prices": json.dumps(PRICES)}
    connection = json.dumps({"conn_type": "kinetic", "extra": extra})
    monkeypatch.setenv("AIRFLOW_CONN_KINETIC_DEFAULT", connection)
    four = {"accelerator": "gpu-l4x4", "chips": 4}
    ran(tmp_path, "job-1", 10, 2, TOLD_TO_STOP, is_spot=True, **four)
    ran(tmp_path, "job-1", 8, 3, attempt=2, **four)
    ran(tmp_path, "job-2", 30, 7, **four)  # Only its last hour is within the day.
    ran(tmp_path, "job-3", 50, 9, **four)
    ran(tmp_path, "job-4", 5, 1, task="score", accelerator="gpu-t4", chips=1)
    ran(tmp_path, "job-5", 5, 1, task="clean", hosts=3)
    ran(tmp_path, "job-6", 5, 1, target="local", accelerator="tpu-v6e-8")
    columns = ("task", "accelerator", "jobs", "chip_hours", "cost")
    assert [[row[name] for name in columns] for row in kinetic_cli("usage --since 1 -o json")] == [
        pytest.approx(row, abs=0.01)
        for row in (
            ["train", "gpu-l4x4", 2, 16, 16],
            ["train", "gpu-l4x4:spot", 1, 8, 2],
            ["clean", "cpu", 1, 0, 1.5],
            ["score", "gpu-t4", 1, 1, None],
        )
    ]
    total = kinetic_cli("usage").splitlines()[-1].split()
    assert total[:6] == ["Total", "5", "23.000", "85.000", "79.50", "EUR"]
    # These attempts have no timesheet, as those of earlier releases.
    assert total[6:] == ["0.000", "0.000", "0.000", "0.000", "23.000", "0.000"]
    assert "above 0" in kinetic_cli("usage --since 0", fails=True)


def used(files, attempt, host, percents, seconds=100):
    recorder = Recorder()
    readings = {f"utilisation/{chip}": Reading(each, 100) for chip, each in enumerate(percents)}
    readings |= {"cpu": Reading(2 + host), "memory": Reading((3 + host) * GIB, 16 * GIB)}
    recorder.add(seconds, readings)
    links = ["https://wandb.ai/a/b/runs/c", "javascript:alert(1)"]
    usage = Usage(device="gpu", period=recorder.period, series=recorder.series(), links=links)
    files.store.write(files.usage_key(attempt, host), usage.to_json())


def summary_of(files, record):
    job_report = asyncio.run(report(files, record))
    read = asyncio.run(resources.read(files, [each.record for each in job_report.attempts]))
    return list(summary.lines(job_report, read, Prices.parse(PRICES))), read


def test_summary_gives_the_cost_the_peaks_and_the_idle_accelerator(tmp_path):
    files, record = ran(tmp_path, "job-1", 3, 2, accelerator="gpu-l4x2", hosts=2, chips=4)
    used(files, 1, 0, [90, 70])
    used(files, 1, 1, [80, 0])
    lines, read = summary_of(files, record)
    assert lines[0].endswith("8.000 chip-hours, estimated cost 8.00 EUR")
    assert lines[2].startswith("Paid time of 2 h 0 min: set-up 0.0 s (0%), restoring")
    assert lines[3:] == [
        "Peak use: GPU 90%, CPU 3.0 cores, memory 4.0 GiB of 16.0 GiB",
        "Mean use: GPU 60%, CPU 2.5 cores",
        "1 of 4 GPUs (GPU 1 on host 1) sat idle for 100% of the time that the function ran.",
        "Metrics: accuracy 0.99997",
    ]
    assert read.links == {"https://wandb.ai/a/b/runs/c": "Weights & Biases"}


def test_chart_joins_attempts_and_sums_up_many_lines(tmp_path):
    ran(tmp_path, "job-1", 5, 1, TOLD_TO_STOP, hosts=2)
    files, record = ran(tmp_path, "job-1", 3, 2, attempt=2, hosts=2)
    used(files, 1, 0, [10] * 8, seconds=400)
    used(files, 2, 0, [20] * 8, seconds=560)
    used(files, 2, 1, [60] * 8, seconds=560)
    chart = summary_of(files, record)[1].chart("utilisation")
    assert (chart.restarts, chart.seconds[-1], len(chart.seconds)) == ([400], 960, 240)
    assert chart.lines["mean"] == [10] * 100 + [40] * 140
    assert (chart.lines["lowest"][-1], chart.lines["highest"][-1]) == (20, 60)


def test_recent_use_is_that_of_the_last_minutes_and_of_the_hosts_that_remain(tmp_path):
    files, record = ran(tmp_path, "job-1", 3, 2, hosts=2)
    recorder = Recorder()
    for seconds, percents in ((3000, (0, 90)), (3600, (60, 0))):
        recorder.add(seconds, {f"utilisation/{n}": Reading(p) for n, p in enumerate(percents)})
    usage = Usage(device="gpu", period=recorder.period, series=recorder.series())
    files.store.write(files.usage_key(1, 0), usage.to_json())
    used(files, 1, 1, [0, 0], seconds=100)
    assert summary_of(files, record)[1].lately() == (30, "1 of 2 GPUs is idle.")


def test_rehearsal_costs_nothing_and_says_that_no_tpu_was_used(tmp_path):
    lines, _ = summary_of(*ran(tmp_path, "job-1", 2, 1, target="local", accelerator="tpu-v6e-8"))
    assert lines[0].endswith("1 attempt(s)")
    assert lines[1].startswith("No TPU was used: this was a rehearsal of tpu-v6e-8")
