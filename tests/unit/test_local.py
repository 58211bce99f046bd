"""The local backend and the directory store."""

import os
from pathlib import Path

import pytest

from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError
from airflow_provider_kinetic.runtime.stores import Stores
from tests.contracts.backends import BackendContract
from tests.contracts.stores import StoreContract


@pytest.mark.slow
class TestLocalBackend(BackendContract):
    def test_accelerator_is_rehearsed_on_virtual_devices(self, jobs):
        flags = jobs.run(
            "import os\ndef main(): return os.environ['XLA_FLAGS']", accelerator="v5e-8"
        )
        assert flags == "--xla_force_host_platform_device_count=8"
        assert jobs.notes[1].startswith("Rehearsing tpu-v5litepod-8 (2x4: 1 host with 8 chips)")

    def test_slice_too_large_to_rehearse(self, jobs):
        with pytest.raises(ConfigurationError, match="too large to rehearse"):
            jobs.start("def main(): pass", accelerator="tpu-v6e-256")

    def test_output_directory_that_cannot_be_made(self, jobs):
        with pytest.raises(ConfigurationError, match="choose another output_dir"):
            jobs.start("def main(): pass", output_dir="dag_file.py/outputs")


class TestDirectoryStore(StoreContract):
    @pytest.fixture
    def store(self, tmp_path):
        return Stores().open(str(tmp_path / "store"))

    def test_unwritable_directory_is_named(self, tmp_path):
        (tmp_path / "file").touch()
        with pytest.raises(KineticError, match="check that the directory is writable"):
            Stores().open(str(tmp_path / "file")).write("a/key", b"")


@pytest.mark.slow
def test_jax_keeps_its_compilations_but_in_a_group_or_where_the_task_says(jobs, index, tmp_path):
    function = jobs.load("import os\ndef main(): return os.getenv('JAX_COMPILATION_CACHE_DIR')")
    folder = Path(jobs.run(function))
    assert folder.is_relative_to(tmp_path / "cache")
    for name in ("old", "new"):
        (folder / name).touch()
    os.utime(folder / "old", (0, 0))
    assert jobs.run(function, env_vars={"JAX_COMPILATION_CACHE_DIR": "/mine"}) == "/mine"
    assert [entry.name for entry in folder.iterdir()] == ["new"]
    assert jobs.run(function, hosts=2) is None
