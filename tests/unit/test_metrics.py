"""Metrics, from `log_metrics()` in a real job to the curves that are shown."""

import dataclasses
import json
import math
import random
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_kinetic import log_metrics
from airflow_provider_kinetic.exceptions import ConfigurationError, RemoteError
from airflow_provider_kinetic.runtime.contract import curves
from airflow_provider_kinetic.runtime.contract.curves import BUCKETS, Curve, joined
from airflow_provider_kinetic.runtime.user import metrics
from dev.stack import wait_for
from tests.jobs import new_identity

points = st.lists(st.tuples(st.integers(0, 300), st.floats(allow_nan=False)), min_size=1)


def stored_points(job, name):
    store = job.files.store
    keys = sorted(key for key in job.files.all_keys() if "/metrics/" in key)
    return [row for key in keys for row in json.loads(store.read(key))["metrics"].get(name, [])]


@given(points)
def test_short_curve_keeps_the_last_value_of_every_step(given_points):
    assert Curve(given_points).points() == sorted(dict(given_points).items())


@given(st.dictionaries(st.integers(0, 10**6), st.floats(allow_nan=False), min_size=1))
def test_thinning_keeps_the_ends_and_the_extremes_and_invents_nothing(values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(curves, "BUCKETS", 2)
        kept = dict(Curve(values.items()).points())
    assert kept.items() <= values.items()
    assert len(kept) <= 6
    assert {min(values), max(values)} <= kept.keys()
    assert {min(values.values()), max(values.values())} <= set(kept.values())


@given(st.lists(points.map(lambda part: sorted(dict(part).items())), min_size=1))
@pytest.mark.slow
def test_later_attempt_replaces_all_from_its_first_step_on(parts):
    whole, restarts = joined((part, -1) for part in parts)
    steps = [step for step, _ in whole]
    assert steps == sorted(set(steps))
    assert [point for point in whole if point[0] >= parts[-1][0][0]] == parts[-1]
    assert set(restarts) <= set(steps)
    assert restarts[-1:] == [parts[-1][0][0]] * (len(parts) > 1)


def test_baseline_that_a_restart_logs_again_hides_nothing_committed():
    first, second = [(0, 9), (1, 8), (2, 7), (3, 6)], [(0, 9.5), (3, 5)]
    assert joined([(first, -1), (second, 2)]) == ([(0, 9.5), (1, 8), (2, 7), (3, 5)], [3])


def test_one_nan_among_many_points_stays_visible():
    noise = random.Random(0)
    curve = Curve((step, math.nan if step == 7777 else noise.random()) for step in range(20_000))
    assert [step for step, value in curve.points() if math.isnan(value)] == [7777]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"loss": "0.5"}, "'loss' is a str that is not one number"),
        ({"loss": np.ones(3)}, "ndarray that is not one number.*log a scalar"),
        ({"loss": None}, "is a NoneType"),
        ({"step": -1}, "whole number from 0"),
        ({"step": 1.5}, "whole number from 0"),
        ({"step": "1"}, "whole number from 0"),
        ({"step": math.nan}, "whole number from 0"),
        ({"a\nb": 1}, "cannot name a metric"),
        ({"x" * 201: 1}, "1 to 200 characters"),
        ({f"loss_{n}": 1 for n in range(201)}, "may log 200 metrics"),
    ],
)
def test_wrong_call_is_refused_also_outside_a_job(arguments, expected, monkeypatch):
    monkeypatch.setattr(metrics, "_names", set())
    assert log_metrics(np.int64(1), loss=np.float32(0.5), hits=np.ones(1), done=True) is None
    with pytest.raises(ConfigurationError, match=expected):
        log_metrics(**arguments)


@pytest.mark.slow
def test_restart_shows_no_step_twice_and_numbering_goes_on_from_the_commit(jobs):
    function = jobs.load("""
        import airflow_provider_kinetic as kinetic
        def main(try_number):
            place = kinetic.output_dir() / "step"
            for step in range(int(place.read_text()) if place.exists() else 0, 10):
                kinetic.log_metrics(step * 10, given=try_number)
                kinetic.log_metrics(counted=try_number)
                if step == 3:
                    place.write_text("4")
                    kinetic.commit()
                assert (try_number, step) != (1, 6)
    """)
    identity = new_identity()
    with pytest.raises(RemoteError):
        jobs.run(function, 1, identity=identity)
    jobs.result(
        job := jobs.start(function, 2, identity=dataclasses.replace(identity, try_number=2))
    )
    lines, values = jobs.report(job).metrics, [1] * 4 + [2] * 6
    assert lines["given"] == (list(zip(range(0, 100, 10), values, strict=True)), [40])
    assert lines["counted"] == (list(enumerate(values)), [4])


@pytest.mark.slow
def test_successful_job_has_only_the_metrics_that_it_logged_or_restored(jobs):
    function = jobs.load("""
        import airflow_provider_kinetic as kinetic
        def main(try_number):
            if try_number == 2:
                return kinetic.log_metrics(0, final=1)
            kinetic.log_metrics(1, loss=0.5)
            kinetic.commit()
            kinetic.log_metrics(1, loss=7)
            kinetic.log_metrics(2, loss=9, diverged=1, final=0)
            raise ValueError
    """)
    identity = new_identity()
    with pytest.raises(RemoteError):
        jobs.result(job := jobs.start(function, 1, identity=identity))
    assert jobs.report(job).last_values == {"loss": 9, "diverged": 1, "final": 0}
    jobs.run(function, 2, identity=dataclasses.replace(identity, try_number=2))
    assert jobs.report(job).last_values == {"loss": 0.5, "final": 1}


@pytest.mark.full_size
@pytest.mark.slow
def test_million_points_are_all_stored_and_thinned_for_display(jobs):
    job = jobs.start("""
        from airflow_provider_kinetic import log_metrics
        def main():
            others = dict.fromkeys("abcdefghi", 0.5)
            for step in range(100_000):
                log_metrics(step, loss=99 if step == 12_347 else 1 / (step + 1), **others)
    """)
    jobs.result(job)
    lines = jobs.report(job).metrics
    assert [BUCKETS / 2 < len(line.points) <= 2 * BUCKETS + 2 for line in lines.values()] == [
        True
    ] * 10
    shown = dict(lines["loss"].points)
    assert (shown[0], shown[12_347], shown[99_999]) == (1, 99, 1e-5)
    assert [row[0] for row in stored_points(job, "loss")] == list(range(100_000))


@pytest.mark.slow
def test_logging_waits_neither_for_a_store_that_is_down_nor_for_a_device(server, jobs, tmp_path):
    jobs.connection |= {"store": "gs://jobs", "env": {"STORAGE_EMULATOR_HOST": server.url}}
    source = """
        import threading
        from pathlib import Path
        from airflow_provider_kinetic import log_metrics

        def main(outage, done):
            computed = threading.Event()

            class Pending:
                size, is_ready = 1, computed.is_set
                def item(self):
                    return computed.wait() and float("nan")

            Path(outage).touch()
            log_metrics(loss=Pending())
            for step in range(60_000):
                log_metrics(loss=step)
            Path(done).touch()
            computed.set()
    """
    job = jobs.start(source, str(server.outage_file), str(tmp_path / "done"))
    wait_for("the last call", (tmp_path / "done").exists)
    time.sleep(0.5)
    server.outage_file.unlink()
    jobs.result(job)
    assert [row[1] for row in stored_points(job, "loss")] == ["NaN", *range(60_000)]


@pytest.mark.slow
def test_points_outlive_a_crash(jobs):
    source = """
        import os
        import airflow_provider_kinetic as kinetic
        def main():
            kinetic.log_metrics(7, loss=1)
            os.abort()
    """
    with pytest.raises(RemoteError):
        jobs.result(job := jobs.start(source))
    assert jobs.report(job).metrics == {"loss": ([(7, 1)], [])}


@pytest.mark.slow
def test_each_metric_is_of_the_lowest_host_that_logs_it_also_if_that_changes_at_a_restart(jobs):
    source = """
        import os, pathlib, signal, time
        import airflow_provider_kinetic as kinetic
        def main(folder):
            host, attempt = kinetic.host_index(), int(os.environ["KINETIC_ATTEMPT"])
            kinetic.log_metrics(everywhere=host)
            if host == [1, 2, 0][attempt - 1]:
                kinetic.log_metrics(loss=attempt)
            if host > 0:
                kinetic.log_metrics(not_on_0=host)
            kinetic.commit()
            pathlib.Path(folder, f"{attempt}-{host}").touch()
            while attempt < 3:
                if host == 0 and len(list(pathlib.Path(folder).glob(f"{attempt}-*"))) == 3:
                    os.kill(os.getppid(), signal.SIGTERM)
                time.sleep(0.2)
            return host or None
    """
    assert jobs.result(job := jobs.start(source, str(jobs.folder), hosts=3)) == 1
    assert {name: line.points for name, line in jobs.report(job).metrics.items()} == {
        "everywhere": [(0, 0), (1, 0), (2, 0)],
        "loss": [(0, 1), (1, 2), (2, 3)],
        "not_on_0": [(0, 1), (1, 1), (2, 1)],
    }
