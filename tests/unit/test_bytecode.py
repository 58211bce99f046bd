"""The bytecode that goes with a job's runner."""

import base64
import dataclasses
import fnmatch
import io
import os
import zipfile

import pytest

from airflow_provider_kinetic.core import archive
from airflow_provider_kinetic.core.archive import compiled_bootstrap_zip, zip_contents
from airflow_provider_kinetic.core.backends.kubernetes import manifest
from airflow_provider_kinetic.core.backends.local import backend
from airflow_provider_kinetic.exceptions import ConfigurationError

LOADED = """
    import inspect
    import airflow_provider_kinetic as kinetic
    def main():
        function = kinetic.output_dir
        return inspect.getmodule(function).__file__, inspect.getsource(function)
"""


def contents(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.slow
def test_job_loads_bytecode_and_still_finds_the_source(jobs):
    file, source = jobs.run(LOADED)
    assert file.endswith("bootstrap.zip/airflow_provider_kinetic/runtime/user/api.pyc")
    assert source.startswith("def output_dir(")


@pytest.mark.slow
def test_bytecode_of_another_python_is_passed_over(jobs, monkeypatch):
    files = contents(compiled_bootstrap_zip())
    python_3_10 = (3439).to_bytes(2, "little")
    files |= {name: python_3_10 + data[2:] for name, data in files.items() if name.endswith(".pyc")}
    monkeypatch.setattr(backend, "compiled_bootstrap_zip", lambda: zip_contents(files))
    assert jobs.run(LOADED)[0].endswith("/api.py")


def test_saved_zip_is_used_only_while_it_is_whole_and_current(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    module = tmp_path / "module.py"
    monkeypatch.setattr(archive, "_bootstrap_files", lambda: {"module.py": module})
    in_new_process = compiled_bootstrap_zip.__wrapped__

    module.write_text("A = 1")
    first = in_new_process()
    (saved,) = (tmp_path / "cache").glob("*/bootstrap-*")
    os.utime(saved, (0, 0))
    assert in_new_process() == first
    assert saved.stat().st_mtime == 0

    saved.write_bytes(saved.read_bytes()[:-9])
    assert in_new_process() == first
    module.write_text("A = 22")
    assert contents(in_new_process())["module.py"] == b"A = 22"
    monkeypatch.setenv("XDG_CACHE_HOME", str(module))  # No folder can be made there.
    assert contents(in_new_process())["module.py"] == b"A = 22"


def test_bytecode_gives_way_to_variables_in_a_secret(jobs):
    submission = jobs.prepare("def main(): pass")

    def kinds_of_file(size):
        launch = dataclasses.replace(submission.launch, function_env={"LARGE": "x" * size})
        data = manifest.secret(dataclasses.replace(submission, launch=launch))["data"]
        files = {name: base64.b64decode(text) for name, text in data.items()}
        assert sum(map(len, data.values() if size < 400_000 else files.values())) <= 2**20
        sent = contents(files["bootstrap.zip"])
        for name in fnmatch.filter(sent, "*.py"):
            compile(sent[name], name, "exec")
        return {name.rpartition(".")[2] for name in sent}

    assert kinds_of_file(30_000) == {"py", "pyc"}
    assert kinds_of_file(250_000) == {"py"}
    assert kinds_of_file(600_000) == {"py"}
    with pytest.raises(ConfigurationError, match="over the 1 MiB"):
        kinds_of_file(2**20)
