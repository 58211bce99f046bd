"""Real wheels of PyTorch and TensorFlow, in GPU jobs whose stand-in driver they cannot use."""

import dataclasses
import os
import sys
from pathlib import Path

import pytest

from airflow_provider_kinetic.core.backends.local import emulation
from airflow_provider_kinetic.exceptions import ConfigurationError, RemoteError
from airflow_provider_kinetic.operators import KineticCommandOperator
from tests.examples import DAGS
from tests.testbed.device_plugin import build_driver

# The examples' wheel is built for CUDA 13.
REQUIREMENTS = DAGS / "pytorch/requirements.txt"
TOO_OLD = r"PyTorch 2\.\S+ cannot use the job's GPU: it was built for CUDA 13\.\d, and .* 12\.4"

USES = """
    import os, pathlib
    def main():
        import torch
        from airflow_provider_kinetic.exceptions import ConfigurationError

        model, weight = torch.nn.Linear(2, 1), torch.ones(2, requires_grad=True)
        loader = torch.utils.data.DataLoader(torch.ones(4, 1, 2), 2, num_workers=1)
        batches = [torch.nn.Flatten()(batch).tolist() for batch in loader]
        driver_calls = pathlib.Path(os.environ["STAND_IN_LOG"]).read_text().split()
        print("Loaded", batches, "after", driver_calls)
        uses = {
            "backward": lambda: weight.sum().backward(),
            "grad": lambda: torch.autograd.grad(weight.sum(), weight),
            "moving": lambda: weight.to("cuda"),
        }
        for name, use in uses.items():
            try:
                use()
            except (ConfigurationError, AssertionError, RuntimeError) as error:
                print(name, error)
        os.environ["KINETIC_TORCH_ON_CPU"] = "1"
        model(weight).backward()
        print("Allowed")
        del os.environ["KINETIC_TORCH_ON_CPU"]
        model(weight)
"""


@pytest.fixture
def on_node(tmp_path, monkeypatch):
    """Return the options of a job on a GPU whose driver has this CUDA."""
    monkeypatch.setattr(emulation, "has_gpu", lambda: True)
    driver = {
        "LD_LIBRARY_PATH": str(build_driver(tmp_path / "driver") / "lib64"),
        "STAND_IN_GPUS": "1",
        "STAND_IN_LOG": str(tmp_path / "driver.log"),
    }
    return lambda cuda, requirements=REQUIREMENTS: {
        "accelerator": "gpu-l4",
        "requirements": requirements,
        "env_vars": driver | {"STAND_IN_CUDA": str(cuda)},
    }


def assert_loads_data_and_runs_no_model(jobs, options, problem):
    with pytest.raises(ConfigurationError, match=f"{problem}.* KINETIC_TORCH_ON_CPU=1"):
        jobs.run(USES, **options)
    # Only the runner's own check has started CUDA.
    assert f"Loaded {[[[1.0, 1.0]] * 2] * 2} after ['cuInit']" in jobs.lines
    refused = [line.split()[0] for line in jobs.lines if " cannot use the job's GPU" in line]
    assert refused[:3] == ["backward", "grad", "moving"]
    assert "Allowed" in jobs.lines


def test_wheel_that_is_too_new_for_the_driver_loads_data_and_runs_no_model(jobs, on_node):
    assert_loads_data_and_runs_no_model(jobs, on_node(12040), TOO_OLD)


@pytest.mark.full_size
@pytest.mark.may_skip
def test_cpu_wheel_loads_data_and_runs_no_model(jobs, on_node, monkeypatch):
    """PyPI has no such wheel, so it is looked for where pip would find one."""
    folder = Path(os.environ.get("PIP_FIND_LINKS", "missing"))
    wheels = sorted(folder.glob(f"torch-*+cpu-cp3{sys.version_info.minor}-*.whl"))
    if not wheels:
        pytest.skip("PIP_FIND_LINKS has no CPU wheel of PyTorch.")
    monkeypatch.setenv("UV_FIND_LINKS", str(folder))
    options = on_node(13000, [f"torch=={wheels[-1].name.split('-')[1]}"])
    problem = r"PyTorch \S+\+cpu cannot use .* built without CUDA, and .* supports CUDA 13\.0"
    assert_loads_data_and_runs_no_model(jobs, options, problem)


@pytest.mark.full_size
def test_command_is_guarded_too_and_an_older_release_of_the_wheels_cuda_will_do(
    jobs, on_node, monkeypatch
):
    jobs.write("train.py", "import torch\ntorch.nn.Linear(1, 1)(torch.ones(1))")
    task = KineticCommandOperator(task_id="t", command=["sh", "-c", "python train.py"])
    call, request = task._call({}, bundle_root=jobs.bundle, base_dir=jobs.bundle), jobs.request
    monkeypatch.setattr(
        jobs,
        "request",
        lambda _, **options: dataclasses.replace(request(int, **options), call=call),
    )
    with pytest.raises(RemoteError, match=TOO_OLD):
        jobs.run(None, **on_node(12040))
    jobs.run(None, **on_node(13000))


TENSORFLOW_USES = """
    import os
    def main():
        os.environ["KERAS_BACKEND"] = "tensorflow"
        import tensorflow as tf
        from airflow_provider_kinetic.exceptions import ConfigurationError

        words = tf.keras.layers.TextVectorization(vocabulary=["a", "b"])
        [batch] = tf.data.Dataset.from_tensors("b").map(words)
        print("Loaded", batch.numpy().tolist())
        os.environ["KINETIC_TENSORFLOW_ON_CPU"] = "1"
        saved = tf.Module()
        saved.weight = tf.Variable(1.0)
        tf.saved_model.save(saved, "saved")
        del os.environ["KINETIC_TENSORFLOW_ON_CPU"]
        try:
            tf.saved_model.load("saved")
        except ConfigurationError:
            print("Refused to load")
        tf.keras.layers.Dense(1)(tf.ones((1, 1)))
"""


@pytest.mark.full_size
def test_tensorflow_that_finds_no_gpu_loads_data_and_runs_no_model(jobs, on_node):
    options = on_node(12040, ["tensorflow==2.22.0"])
    # TensorFlow tries to use the stand-in GPU if it can load NVML.
    for library in Path(options["env_vars"]["LD_LIBRARY_PATH"]).glob("libnvidia-ml*"):
        library.unlink()
    with pytest.raises(ConfigurationError, match=r"TensorFlow 2\.\S+ cannot use the job's GPU"):
        jobs.run(TENSORFLOW_USES, **options)
    assert {"Loaded [3]", "Refused to load"} <= set(jobs.lines)
