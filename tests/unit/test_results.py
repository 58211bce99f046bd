"""What a job returns, raises and leaves behind."""

import json
import math
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.exceptions import (
    EnvironmentSetupError,
    KineticError,
    OutOfMemory,
    PackagingError,
    RemoteError,
)
from airflow_provider_kinetic.runtime.contract.scratch import Scratch
from airflow_provider_kinetic.runtime.user.report.results import to_json_value
from airflow_provider_kinetic.runtime.user.report.returned_paths import ReturnedPaths


def convert(value):
    return to_json_value(value, ReturnedPaths(Scratch(Path("/scratch")), "gs://bucket/out"))


@pytest.mark.slow
def test_values_are_converted_in_the_job(jobs):
    source = """
        import datetime, os, pathlib
        import numpy as np
        import airflow_provider_kinetic as kinetic
        def main():
            weights = kinetic.output_dir() / "run 1" / "w.bin"
            weights.parent.mkdir()
            weights.write_text("weights")
            return {
                "path": weights, "text": str(weights), "uri": os.environ["KINETIC_OUTPUT_DIR"],
                "elsewhere": pathlib.Path("/etc/hosts"), 7: datetime.date(2026, 1, 2),
                "numbers": (np.float32(0.5), np.arange(2), np.bool_(1), np.nan, -np.inf),
            }
    """
    job = jobs.start(source)
    value = jobs.result(job)
    outputs = f"{jobs.folder}/store/outputs/{job.files.job_id}"
    assert value == {
        "path": f"{outputs}/run 1/w.bin",
        "text": f"{outputs}/run 1/w.bin",
        "uri": outputs,
        "elsewhere": "/etc/hosts",
        "7": "2026-01-02",
        "numbers": [0.5, [0, 1], True, "NaN", "-Infinity"],
    }
    assert Path(value["path"]).read_text() == "weights"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "error", "expected"),
    [
        ("return {'model': object()}", PackagingError, r"result\['model'\] is of type object"),
        ("return 'x' * 2_000_000", PackagingError, "1 MiB.*return its path.*outputs are kept"),
        ("raise ValueError", RemoteError, "^ValueError\n"),
        ("import os; os._exit(0)", RemoteError, "exited with code 0 before the function returned"),
        ("import sys; sys.exit(2)", RemoteError, r"called exit\(2\) instead of returning"),
        ("import sys; sys.exit('0')", RemoteError, r"called exit\('0'\) instead of returning"),
        ("import ctypes; ctypes.string_at(0)", RemoteError, "Segmentation fault"),
        ("bytearray(2**60)", OutOfMemory, "^MemoryError"),
        ("import absent_module", EnvironmentSetupError, "'absent_module'; add .*requirements.txt"),
    ],
)
def test_failure_is_named_and_outputs_are_kept(jobs, tmp_path, ending, error, expected):
    source = f"""
        import airflow_provider_kinetic as kinetic
        def main():
            (kinetic.output_dir() / "model.bin").write_text("trained")
            {ending}
    """
    with pytest.raises(error, match=expected) as raised:
        jobs.run(source, output_dir=tmp_path / "kept")
    assert (tmp_path / "kept" / "model.bin").read_text() == "trained"
    assert raised.value.retryable == (error in (RemoteError, OutOfMemory))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message", "error"),
    [
        ("JaxRuntimeError", "RESOURCE_EXHAUSTED: Out of memory", OutOfMemory),
        ("AcceleratorError", "CUDA error: device-side assert triggered", RemoteError),
        ("RuntimeError", "Array has been deleted", PackagingError),
    ],
)
def test_devices_error_on_reading_the_result_is_the_functions_own(jobs, name, message, error):
    """`tests/gpu` has the real errors, which only a device raises this late."""
    source = """
        def main(name, message):
            class Pending:
                shape = ()
                def tolist(self):
                    raise type(name, (Exception,), {})(message)
            return {"loss": Pending()}
    """
    with pytest.raises(error, match=message) as raised:
        jobs.run(source, name, message)
    assert raised.value.retryable == (error is not PackagingError)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["sys.exit(0)", "sys.exit()", "click.command()(lambda: 7)([])"])
def test_exit_with_code_0_is_a_success_with_none(jobs, tmp_path, ending):
    source = f"""
        import click, sys
        import airflow_provider_kinetic as kinetic
        def main():
            (kinetic.output_dir() / "model.bin").write_text("trained")
            {ending}
            return "not reached"
    """
    assert jobs.run(source, output_dir=tmp_path / "kept") is None
    assert (tmp_path / "kept" / "model.bin").read_text() == "trained"


@pytest.mark.slow
def test_exit_with_code_0_after_sigterm_is_a_preemption(jobs):
    source = """
        import os, signal, sys, time
        def main():
            if os.environ["KINETIC_ATTEMPT"] == "1":
                signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
                os.kill(os.getppid(), signal.SIGTERM)
                time.sleep(60)
            return os.environ["KINETIC_ATTEMPT"]
    """
    assert jobs.run(source) == "2"


@pytest.mark.slow
def test_exit_with_code_0_before_the_function_is_called_fails(jobs):
    jobs.write("quits.py", "import os, sys\nif 'KINETIC_ATTEMPT' in os.environ: sys.exit(0)\nX = 1")
    with pytest.raises(KineticError, match="exit"):
        jobs.run("import quits\ndef main(): return quits.X")


@pytest.mark.slow
def test_error_begins_with_the_remote_one_and_shows_source_lines(jobs):
    jobs.write("sibling.py", "def check(rate):\n    raise ValueError(f'rate {rate} is too high')")
    job = jobs.start("import sibling\n\ndef main():\n    sibling.check(rate=9)\n")
    (jobs.bundle / "dag_file.py").unlink()
    with pytest.raises(RemoteError) as raised:
        jobs.result(job)
    first, _, *trace = str(raised.value).splitlines()
    assert first == "ValueError: rate 9 is too high"
    assert [line for line in trace if line.strip(" ~^")][1:5] == [
        f'  File "{jobs.bundle}/dag_file.py", line 4, in main',
        "    sibling.check(rate=9)",
        '  File "sibling.py", line 2, in check',
        "    raise ValueError(f'rate {rate} is too high')",
    ]


@pytest.mark.slow
def test_enormous_error_is_cut(jobs):
    with pytest.raises(RemoteError) as raised:
        jobs.run("def main(): raise KeyError('x' * 10**6 + '\\udc80')")
    assert len(str(raised.value)) < 40_000


@pytest.mark.slow
def test_killed_runner_is_never_success_and_takes_the_function_along(jobs, tmp_path):
    source = """
        import os, signal, time
        def main(marker):
            print("last words")
            time.sleep(0.5)
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(0.5)
            open(marker, "w").close()
    """
    with pytest.raises(KineticError, match="ended without a result"):
        jobs.run(source, str(tmp_path / "survived"))
    assert jobs.lines == ["last words"]
    jobs.run("import time\ndef main(): time.sleep(1)")
    assert not (tmp_path / "survived").exists()


@pytest.mark.slow
def test_function_may_write_to_the_durable_directory_itself(jobs):
    source = """
        import os, pathlib
        def main():
            path = pathlib.Path(os.environ["KINETIC_OUTPUT_DIR"], "direct.txt")
            path.write_text("direct")
            return path
    """
    assert Path(jobs.run(source)).read_text() == "direct"


@pytest.mark.slow
def test_returned_path_always_exists(jobs):
    source = """
        from pathlib import Path
        import airflow_provider_kinetic as kinetic
        def main():
            Path("model.bin").write_text("saved beside the process")
            (kinetic.output_dir() / "empty").mkdir()
            return Path("model.bin"), kinetic.output_dir() / "empty"
    """
    model, empty = jobs.run(source)
    assert Path(model).read_text() == "saved beside the process"
    assert Path(empty).is_dir()


def test_job_functions_work_outside_a_job(monkeypatch, tmp_path):
    assert kinetic.output_dir() == kinetic.output_dir()
    assert os.access(kinetic.output_dir(), os.W_OK)
    assert (kinetic.host_index(), kinetic.host_count()) == (0, 1)
    monkeypatch.setenv("KINETIC_OUTPUT_DIR", str(tmp_path / "mine"))
    assert kinetic.output_dir() == tmp_path / "mine"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Path("/scratch/outputs"), "gs://bucket/out"),
        ("/scratch/outputs/../secret", "/scratch/outputs/../secret"),
        ("/scratch/outputs-2/a", "/scratch/outputs-2/a"),
        (np.longdouble(1.5), 1.5),
        (pd.Series({"loss": 0.5, "accuracy": np.nan}), {"loss": 0.5, "accuracy": "NaN"}),
        (pd.Series([7, 7, 3]).value_counts(), {"7": 2, "3": 1}),
        (pd.Series([1], index=pd.to_datetime(["2026-01-02"])), {"2026-01-02T00:00:00": 1}),
        (pd.Series([5, 6]), [5, 6]),
        ([pd.Series([5, None], dtype="Int64"), pd.NaT], [[5, None], None]),
        (np.array([np.inf]), ["Infinity"]),
        (np.datetime64("2026-01-02T03:04:05", "ns"), "2026-01-02T03:04:05"),
    ],
)
def test_conversion(value, expected):
    assert convert(value) == expected


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([b"raw"], r"result\[0\] is of type bytes"),
        ({1: "a", "1": "b"}, "twice"),
        ({"__classname__": "os.system"}, "reserves"),
        (2**64, "too large an integer"),
        ("\udc80", "Unicode"),
        ({"text": "a\0b"}, r"result\['text'\] holds a NUL"),
        ({"a\0": 1}, "A key of result holds a NUL"),
        (pd.Series([1, 2], index=["a", "a"]), "'a' twice"),
        (cycle(), "contains itself"),
        (np.broadcast_to(0.0, (10**6, 10**6)), r"shape \(1000000, 1000000\)"),
    ],
)
def test_refusal(value, expected):
    with pytest.raises(PackagingError, match=expected):
        convert(value)


def test_result_that_repeats_a_large_string_is_refused_before_it_is_built():
    value = ["x" * 2**20] * 5000
    tracemalloc.start()
    try:
        with pytest.raises(PackagingError, match="1 MiB"):
            convert(value)
        assert tracemalloc.get_traced_memory()[1] < 20 * 2**20
    finally:
        tracemalloc.stop()


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"))
# XCom reserves some keys that start with two underscores.
keys = texts.filter(lambda text: not text.startswith("__"))
leaves = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | texts


@pytest.mark.slow
@given(st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keys, inner)))
def test_json_values_survive_and_nothing_is_non_finite(value):
    converted = convert(value)
    assert json.loads(json.dumps(converted, allow_nan=False)) == converted
    assert converted == json.loads(json.dumps(value), parse_constant=str)
    assert not (isinstance(converted, float) and math.isnan(converted))
