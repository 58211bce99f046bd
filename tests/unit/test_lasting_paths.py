"""A path that a job has written into its outputs works in the next job."""

import subprocess
from pathlib import Path

import pytest

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.core.backends.local.host import Host
from airflow_provider_kinetic.exceptions import RemoteError
from airflow_provider_kinetic.runtime.runner.input_copies import LARGE_BYTES
from dev.stack import wait_for
from tests.recorded_paths import LOAD, TRAIN
from tests.unit.test_s3_jobs import prefix, s3_jobs  # noqa: F401

pytestmark = pytest.mark.slow

# It marks its copy, waits to be told, and then says what it finds at its own and a recorded path.
WAITS = """
    import json, os, pathlib, time
    def main(base, adapter, name, signals):
        pathlib.Path(base, "mark").write_text(name)
        pathlib.Path(signals, f"{name}-waits").touch()
        while not os.path.exists(f"{signals}/{name}-may-end"):
            time.sleep(0.02)
        has_all = os.path.isdir(adapter)
        recorded = json.loads(pathlib.Path(adapter, "config.json" * has_all).read_text())
        files = f"{base}/mark", f"{recorded['base']}/weights", *[recorded["best"]] * has_all
        return base == recorded["base"], *(pathlib.Path(file).read_text() for file in files)
"""
WITHOUT_NAMESPACES = """
    echo 0 > /proc/sys/user/max_user_namespaces
    exec setpriv --bounding-set=-sys_admin "$@"
"""


def test_paths_work_with_a_bucket(s3_jobs, minio, prefix):  # noqa: F811
    minio.boto().put_object(Bucket="models", Key=f"{prefix}/base/weights", Body=b"base")
    base = f"s3://models/{prefix}/base"
    adapter = s3_jobs.run(TRAIN, Data(base))
    assert s3_jobs.run(LOAD, Data(adapter), Data(f"{base}/")) == [True, "base", "best"]


def test_error_says_to_pass_the_input_whose_path_was_recorded(jobs):
    adapter = jobs.run(TRAIN, Data(base := jobs.write("base/weights", "base").parent))
    source = """
        import json, pathlib
        def main(adapter, *_):
            recorded = json.loads(pathlib.Path(adapter, "config.json").read_text())
            pathlib.Path(recorded["base"], "no-such-file").read_text()
    """
    with pytest.raises(RemoteError, match="pass the same Data to this task too"):
        jobs.run(source, Data(adapter))
    with pytest.raises(RemoteError, match="no-such-file") as raised:
        jobs.run(source, Data(adapter), Data(base))
    assert "pass the same Data" not in str(raised.value)


def test_paths_work_with_a_folder_above_a_location_of_ones_own(jobs):
    base = jobs.write("base/weights", "base").parent
    jobs.run(TRAIN, Data(base), output_dir=jobs.folder / "models" / "a")
    given = Data(jobs.folder / "models"), Data(base), "a/adapter"
    assert jobs.run(LOAD, *given) == [True, "base", "best"]
    assert [path.name for path in jobs.folder.glob("store/processes/inputs/*")] == ["locks"]


@pytest.mark.full_size
def test_paths_of_a_resumed_job_lead_to_its_own_outputs_and_then_to_the_next_jobs_input(jobs):
    base = jobs.write("base/weights", "base").parent
    jobs.result(first := jobs.start(TRAIN, Data(base)))
    source = """
        import json, pathlib
        import airflow_provider_kinetic as kinetic
        def main():
            recorded = json.loads((kinetic.output_dir() / "adapter/config.json").read_text())
            pathlib.Path(recorded["best"]).write_text("better")
            return pathlib.Path(recorded["best"]).parent
    """
    adapter = jobs.run(source, resume_from=first.files.job_id)
    assert first.files.job_id not in adapter
    assert jobs.run(LOAD, Data(adapter), Data(base)) == [True, "base", "better"]


@pytest.mark.parametrize(
    "way", ["copies", "no namespaces", pytest.param("overlays", marks=pytest.mark.full_size)]
)
def test_jobs_side_by_side_have_their_own_copies_and_outlast_each_other(jobs, monkeypatch, way):
    if subprocess.run(["unshare", "-Urm", "true"]).returncode:
        pytest.skip("This machine has no user namespaces.")
    if way == "no namespaces":
        spawn, words = Host.spawn, ["unshare", "-Ur", "sh", "-ec", WITHOUT_NAMESPACES, "sh"]
        monkeypatch.setattr(Host, "spawn", lambda h, args, *rest: spawn(h, [*words, *args], *rest))
    base = jobs.write("base/weights", "base").parent
    with (base / "sparse").open("wb") as file:
        file.truncate(LARGE_BYTES + 1 if way == "overlays" else 1)
    jobs.write(".kineticignore", "base/")
    adapter, started = jobs.run(TRAIN, Data(base)), {}
    # The one that has only a part of the outputs comes first, so that it holds the shared links.
    for name, given in {
        "part": f"{adapter}/config.json",
        "brief": adapter,
        "last": adapter,
    }.items():
        started[name] = jobs.start(WAITS, Data(base), Data(given), name, str(jobs.folder))
        wait_for(f"the {name} job", (jobs.folder / f"{name}-waits").exists)
    is_same = way != "no namespaces"
    expected = {"brief": [is_same, "brief", "base", "best"], "part": [True, "part", "base"]}
    for name, found in (expected | {"last": [is_same, "last", "base", "best"]}).items():
        (jobs.folder / f"{name}-may-end").touch()
        assert jobs.result(started[name]) == found
    assert not (base / "mark").exists()
    assert Path(adapter, "best").read_text() == "best"
