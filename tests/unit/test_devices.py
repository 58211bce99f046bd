"""What a job that asks for an accelerator is given, and how it finds out that it has it."""

import pytest

from airflow_provider_kinetic.core.backends.local import emulation
from airflow_provider_kinetic.core.images.choice import PYTHON
from airflow_provider_kinetic.exceptions import EnvironmentSetupError
from airflow_provider_kinetic.runtime.runner import devices
from tests.testbed.device_plugin import build_driver

PLATFORMS = "import os\ndef main(): return os.environ['JAX_PLATFORMS']"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return {"LD_LIBRARY_PATH": str(build_driver(tmp_path_factory.mktemp("driver")) / "lib64")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "expected"),
    [({}, "cuInit failed with CUDA_ERROR_NO_DEVICE"), ({"STAND_IN_GPUS": "3"}, "3 of the 4")],
)
def test_driver_that_lacks_a_gpu_is_named_and_another_node_may_be_tried(driver, gpus, expected):
    with pytest.raises(EnvironmentSetupError, match=expected) as raised:
        devices.check("gpu", 4, driver | gpus)
    assert raised.value.retryable


@pytest.mark.slow
def test_rehearsal_on_the_machines_gpu_checks_it(jobs, driver, monkeypatch):
    monkeypatch.setattr(emulation, "has_gpu", lambda: True)
    with pytest.raises(EnvironmentSetupError, match="cannot use its GPU"):
        jobs.run("def main(): pass", accelerator="gpu-a100x4", env_vars=driver)
    jobs.run("def main(): pass", accelerator="gpu-a100x4", env_vars=driver | {"STAND_IN_GPUS": "1"})
    assert jobs.lines[-1] == "Found 1 x Stand-in"


@pytest.mark.slow
def test_rehearsal_on_the_cpu_needs_no_device_and_says_what_it_is(jobs):
    assert jobs.run(PLATFORMS, accelerator="tpu-v5litepod-4") == "cpu"
    assert any(note.startswith("Rehearsing tpu-v5litepod-4") for note in jobs.notes)


@pytest.mark.parametrize(
    ("options", "has_tools"),
    [
        ({"accelerator": "tpu-v6e-8"}, False),
        ({"accelerator": "gpu-l4"}, True),
        ({"requirements": ["widget @ git+https://example.com/widget"]}, True),
        ({"container_image": "bundled"}, True),
    ],
)
def test_image_has_a_compiler_and_git_where_they_are_needed(jobs, server, options, has_tools):
    place = {"project": "p", "zone": "us-central1-a", "cluster": "c", "store": "gs://jobs"}
    jobs.connection = {
        "target": "kubernetes",
        **place,
        "env": {"STORAGE_EMULATOR_HOST": server.url},
    }
    if "container_image" in options:
        jobs.connection["image_repository"] = "registry.example.com/team"
    submission = jobs.prepare("def main(): pass", **options)
    image = submission.recipe.base if submission.recipe else submission.image
    assert image == (f"python:{PYTHON}" if has_tools else f"python:{PYTHON}-slim")
