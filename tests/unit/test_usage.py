"""Sampling what a job uses: the record, the host, and each kind of accelerator."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import grpc
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tpu_info.proto import tpu_metric_service_pb2 as messages
from tpu_info.proto import tpu_metric_service_pb2_grpc as services

from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.contract.store_layout import JobFiles
from airflow_provider_kinetic.runtime.diagnostics.accelerators.gpu import GpuSampler
from airflow_provider_kinetic.runtime.diagnostics.accelerators.tpu import TpuSampler
from airflow_provider_kinetic.runtime.diagnostics.this_host import ThisHost
from airflow_provider_kinetic.runtime.diagnostics.usage import (
    Reading,
    Recorder,
    Usage,
    tracker_links,
    tracker_of,
)
from airflow_provider_kinetic.runtime.diagnostics.usage_monitor import UsageMonitor
from airflow_provider_kinetic.runtime.stores.directory import DirectoryStore
from tests.testbed.device_plugin import build_driver

GIB = 2**30


@given(st.lists(st.tuples(st.floats(0.5, 5000), st.integers(0, 100)), min_size=1, max_size=60))
def test_peak_mean_and_idle_time_are_exact_however_long_the_job(samples):
    recorder, elapsed = Recorder(), 0
    for seconds, percent in samples:
        elapsed += seconds
        recorder.add(elapsed, {"utilisation/0": Reading(percent, 100)})
    series = recorder.series()["utilisation/0"]
    assert series.peak == max(percent for _, percent in samples)
    assert series.mean == pytest.approx(sum(s * percent for s, percent in samples) / elapsed)
    assert series.idle_seconds == pytest.approx(sum(s for s, percent in samples if percent < 5))
    assert len(series.values) <= 240
    assert (len(series.values) - 1) * recorder.period < elapsed + 1e-6
    assert elapsed <= len(series.values) * recorder.period + 1e-6


def test_six_weeks_on_eight_gpus_stay_small_and_keep_a_short_spike():
    recorder = Recorder()
    for hour in range(1, 6 * 7 * 24):
        readings = {f"utilisation/{gpu}": Reading(hour % 97 + 0.123) for gpu in range(8)}
        readings |= {f"device-memory/{gpu}": Reading(70 * GIB + hour) for gpu in range(8)}
        recorder.add(hour * 3600, readings | {"memory": Reading(9 * GIB if hour == 500 else GIB)})
    assert max(recorder.series()["memory"].values) == 9 * GIB
    assert len(Usage(series=recorder.series()).to_json()) < 60_000


@pytest.mark.slow
def test_every_host_records_what_its_processes_measure_themselves(jobs):
    source = """
        import os, resource, subprocess, sys, time
        import airflow_provider_kinetic as kinetic
        BURN = "import time\\nwhile time.process_time() < 0.3: pass"
        def main():
            held = b"x" * 300 * 2**20 if kinetic.host_index() == 0 else b""
            for _ in range(4 if held else 0):
                subprocess.run([sys.executable, "-c", BURN])
            time.sleep(3)
            return sum(os.times()[:4]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    """
    job = jobs.start(source, hosts=2)
    cpu_seconds, memory = jobs.result(job)
    busy, quiet = (job.files.read(Usage, job.files.usage_key(1, host)).series for host in (0, 1))
    assert busy["cpu"].mean * busy["cpu"].seconds == pytest.approx(cpu_seconds, abs=0.3)
    assert busy["memory"].peak == pytest.approx(memory, rel=0.1)
    assert quiet["memory"].peak < 100 * 2**20 < quiet["memory"].limit
    assert 0 < quiet["disk"].peak < quiet["disk"].limit


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = build_driver(tmp_path_factory.mktemp("driver"))
    return {**os.environ, "LD_LIBRARY_PATH": str(folder / "lib64"), "STAND_IN_GPUS": "2"}


@pytest.mark.slow
def test_each_gpu_is_read_through_nvml(driver):
    sampler, memory = GpuSampler(driver), (6 * GIB, 24 * GIB)
    assert (sampler.sample() or sampler.sample()) == {
        "utilisation/0": (80, 100),
        "utilisation/1": (0, 100),
        "device-memory/0": memory,
        "device-memory/1": memory,
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "expected"),
    [("hang", []), ("crash", []), ("mig", ["device-memory/0", "device-memory/1"])],
)
def test_faulty_driver_costs_only_its_samples(driver, fault, expected):
    sampler, started = GpuSampler(driver | {"STAND_IN_NVML": fault}), time.monotonic()
    assert list(sampler.sample()) == expected
    assert time.monotonic() - started < 5


@contextmanager
def libtpu(metrics):
    """Serve metrics as libtpu does, from Google's own definition of the service."""

    class Service(services.RuntimeMetricServiceServicer):
        def GetRuntimeMetric(self, request, context):
            if request.metric_name not in metrics:
                context.abort(grpc.StatusCode.NOT_FOUND, "no such metric")
            response = messages.MetricResponse()
            response.metric.name = request.metric_name
            for device, value in metrics[request.metric_name].items():
                metric = response.metric.metrics.add()
                metric.attribute.key, metric.attribute.value.int_attr = "device-id", device
                metric.timestamp.GetCurrentTime()
                setattr(metric.gauge, "as_int" if isinstance(value, int) else "as_double", value)
            return response

    server = grpc.server(ThreadPoolExecutor(1))
    services.add_RuntimeMetricServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield TpuSampler({"TPU_RUNTIME_METRICS_PORTS": f"{port},1"})
    finally:
        server.stop(0)


def test_each_tpu_is_read_from_libtpus_service():
    metrics = {
        "tpu.runtime.tensorcore.dutycycle.percent": {201: 0.0, 0: 97.5},
        "tpu.runtime.hbm.memory.usage.bytes": {0: 20 * GIB, 201: 0},
        "tpu.runtime.hbm.memory.total.bytes": {201: 31 * GIB, 0: 32 * GIB},
    }
    with libtpu(metrics) as sampler:
        assert sampler.sample() == {
            "utilisation/0": (97.5, 100),
            "utilisation/1": (0, 100),
            "device-memory/0": (20 * GIB, 32 * GIB),
            "device-memory/1": (0, 31 * GIB),
        }


def test_metric_that_libtpu_lacks_is_left_out():
    with libtpu({"tpu.runtime.tensorcore.dutycycle.percent": {0: 50.0}}) as sampler:
        assert sampler.sample() == {"utilisation/0": (50, 100)}


RUN = "0123456789abcdef" * 2


@pytest.mark.parametrize(
    ("line", "link", "tracker"),
    [
        ("🏃 View run a-b-1 at: {}", f"http://mlflow:5000/#/experiments/7/runs/{RUN}", "MLflow"),
        ("View run x at: {}.", f"https://a.example/ml/experiments/12/runs/{RUN}", "MLflow"),
        ("wandb: 🚀 View run at {}", "https://wandb.ai/team/llm/runs/x1y2", "Weights & Biases"),
        ("wandb: View run at: {}?apiKey=1", "http://w.example:8/t/p/runs/a", "Weights & Biases"),
    ],
)
def test_trackers_runs_are_found_in_the_lines_that_their_clients_print(line, link, tracker):
    assert tracker_links(line.format(link)) == [link]
    assert tracker_of(link) == tracker


@pytest.mark.parametrize(
    "text",
    [
        "https://github.example/team/actions/runs/123",
        "wandb: View project at https://wandb.ai/team/llm",
        "wandb: javascript://wandb.ai/a/b/runs/c",
        f"http://user:***@mlflow/#/experiments/7/runs/{RUN}",
    ],
)
def test_other_addresses_are_not_links(text):
    assert tracker_links(text) == []


@pytest.mark.slow
def test_sampling_eight_gpus_takes_under_a_hundredth_of_a_core_and_survives_the_store(
    driver, tmp_path
):
    (tmp_path / "store").touch()  # Every upload fails.
    files = JobFiles(DirectoryStore(tmp_path / "store"), "job-1")
    launch = SimpleNamespace(device="gpu", has_container=True)
    host = ThisHost(launch, files, 1, 0, Scratch(tmp_path), None)
    monitor = UsageMonitor(host, driver | {"STAND_IN_GPUS": "8"}, lambda: (0, 0))
    threads_before = set(_tasks())
    monitor.start()
    time.sleep(2.5)  # The helper process starts once.
    own = set(_tasks()) - threads_before
    before, started = _nanoseconds(own), time.monotonic()
    time.sleep(8)
    share = (_nanoseconds(own) - before) / 1e9 / (time.monotonic() - started)
    monitor.stop()
    print(f"Share of a core: {share:.2%}")
    assert share < 0.01
    (tmp_path / "store").unlink()
    monitor.save()
    assert files.read(Usage, files.usage_key(1, 0)).series["utilisation/7"].seconds > 0


def _tasks():
    """Return the /proc folders of this process's threads and children."""
    children = (Path("/proc", str(child.pid)) for child in psutil.Process().children())
    return [*Path("/proc/self/task").iterdir(), *children]


def _nanoseconds(tasks):
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks)
