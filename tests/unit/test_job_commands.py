"""The commands that fetch from a job and look into it, on the local machine."""

import asyncio
import dataclasses
import functools
import json
import os
import re
import shutil
import subprocess
import sys
import time

import pytest

from airflow_provider_kinetic.core.payload.call.packing import CommandCall
from airflow_provider_kinetic.core.submit import prepare
from airflow_provider_kinetic.exceptions import ConfigurationError, RemoteError
from dev.stack import wait_for
from tests.debugger import Debugger

pytestmark = pytest.mark.slow

SAVES = """
    import airflow_provider_kinetic as kinetic
    def main(text, fails=False):
        (kinetic.output_dir() / "sub dir").mkdir()
        (kinetic.output_dir() / "sub dir" / "mödel.bin").write_text(text)
        (kinetic.output_dir() / "empty").mkdir()
        if fails:
            raise ValueError("no good")
        return {"loss": 0.25}
"""
WAITS = """
    import pathlib, time
    import airflow_provider_kinetic as kinetic
    def main(signal):
        (kinetic.output_dir() / f"{kinetic.host_index()}.txt").write_text("committed")
        kinetic.commit()
        for number in range(5):
            print("before", number)
        while kinetic.host_index() == 0 and not pathlib.Path(signal).exists(): time.sleep(0.1)
        while not pathlib.Path(signal).exists(): time.sleep(0.1)
        print("after")
"""


@pytest.fixture(autouse=True)
def _connection(jobs, monkeypatch, tmp_path):
    extra = {"target": "local", "store": jobs.profile.site.store}
    connection = json.dumps({"conn_type": "kinetic", "extra": extra})
    monkeypatch.setenv("AIRFLOW_CONN_KINETIC_DEFAULT", connection)
    monkeypatch.chdir(tmp_path)


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def ended(jobs, *args, **options):
    job = jobs.start(SAVES, *args, **options)
    asyncio.run(job.wait(jobs.listener, "test"))
    return job.files.job_id


def test_result_and_files_are_fetched_and_no_other_file_is_replaced(jobs, kinetic_cli, tmp_path):
    job_id = ended(jobs, "weights")
    assert json.loads(kinetic_cli(f"jobs result {job_id}")) == {"loss": 0.25}
    for _ in range(2):
        assert kinetic_cli(f"jobs download {job_id}") == f"1 file(s), 7 bytes, in {job_id}\n"
    assert files_in(tmp_path / job_id) == {"sub dir/mödel.bin": "weights"}
    assert (tmp_path / job_id / "empty").is_dir()
    other = ended(jobs, "other", True)
    assert "ValueError: no good" in kinetic_cli(f"jobs result {other}", fails=True)
    assert "were kept: sub dir/mödel.bin" in kinetic_cli(f"jobs download {other} {job_id}", True)
    assert files_in(tmp_path / job_id) == {"sub dir/mödel.bin": "weights"}
    kinetic_cli(f"jobs download {other} new/folder")
    assert files_in(tmp_path / "new/folder") == {"sub dir/mödel.bin": "other"}
    assert "Cannot write" in kinetic_cli(f"jobs download {other} {os.devnull}", fails=True)


def test_failed_job_gives_its_files_as_left_or_its_commit(jobs, kinetic_cli, tmp_path):
    job = jobs.start("""
        import airflow_provider_kinetic as kinetic
        def main():
            (kinetic.output_dir() / "model").write_text("whole")
            kinetic.commit()
            (kinetic.output_dir() / "model").write_text("ha")
            raise ValueError
    """)
    asyncio.run(job.wait(jobs.listener, "test"))
    kinetic_cli(f"jobs download {job.files.job_id} left")
    kinetic_cli(f"jobs download {job.files.job_id} committed --commit")
    assert files_in(tmp_path / "left") == {"model": "ha"}
    assert files_in(tmp_path / "committed") == {"model": "whole"}
    without = ended(jobs, "text", True)
    assert "has no commit" in kinetic_cli(f"jobs download {without} --commit", fails=True)


def test_shared_location_gives_only_the_jobs_own_files(jobs, kinetic_cli, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (shared / "neighbour.txt").touch()
    first = ended(jobs, "first", output_dir=shared)
    time.sleep(2.1)
    second = ended(jobs, "second", output_dir=shared)
    kinetic_cli(f"jobs download {second} copy")
    assert files_in(tmp_path / "copy") == {"sub dir/mödel.bin": "second"}
    assert "replaced after the job had ended" in kinetic_cli(f"jobs download {first}", fails=True)
    assert files_in(tmp_path / first) == {}
    failed = ended(jobs, "third", True, output_dir=shared)
    kinetic_cli(f"jobs download {failed}")
    assert files_in(tmp_path / failed) == {"sub dir/mödel.bin": "third"}


def test_running_job_is_looked_into_and_then_cancelled(jobs, kinetic_cli, tmp_path):
    job = jobs.start(WAITS, str(tmp_path / "never"), hosts=2, env_vars={"GREETING": "a  $b"})
    job_id = job.files.job_id
    with jobs.watching(job):
        wait_for("both hosts", lambda: "[host 0] before 4" in jobs.lines and len(jobs.lines) >= 10)
        assert "has not ended" in kinetic_cli(f"jobs result {job_id}", fails=True)
        summary = kinetic_cli(f"jobs stack {job_id}").splitlines()[0]
        # A loop is now and then caught inside one of its calls.
        summary = re.sub(r"waits in `\S+` at", "is at", summary)
        assert summary.endswith("host 0 is at dag_file.py:9; host 1 is at dag_file.py:10.")
        script = "from os import environ as e; print(e['GREETING'], input(), e['RANK']); exit(3)"
        cli = [sys.executable, "-m", "airflow_provider_kinetic", "jobs", "exec", job_id]
        done = subprocess.run(
            [*cli, "--host", "1", "--", "python", "-c", script],
            input="typed",
            text=True,
            capture_output=True,
        )
        assert (done.stdout, done.returncode) == ("a  $b typed 1\n", 3)
        assert "from 0 to 1" in kinetic_cli(f"jobs exec {job_id} --host 2 -- ls", fails=True)
        assert "give its task debug=True" in kinetic_cli(f"jobs debug {job_id}", fails=True)
    assert "is stopped" in kinetic_cli(f"jobs stack {job_id}", fails=True)
    kinetic_cli(f"jobs download {job_id} copy")
    assert files_in(tmp_path / "copy") == {"0.txt": "committed", "1.txt": "committed"}


def test_tail_gives_each_hosts_last_lines_and_follows_from_there(jobs, kinetic_cli, tmp_path):
    job = jobs.start(WAITS, str(signal := tmp_path / "go"), hosts=2)
    job_id = job.files.job_id
    last_two = [f"[host {host}] before {number}" for host in (0, 1) for number in (3, 4)]
    wait_for(
        "the log", lambda: kinetic_cli(f"jobs logs {job_id} --tail 2").splitlines() == last_two
    )
    with subprocess.Popen(["sh", "-c", 'sleep 1; touch "$0"', signal]):
        followed = kinetic_cli(f"jobs logs {job_id} --tail 2 -f").splitlines()
    assert followed[:4] == last_two
    printed = sorted(line for line in followed[4:] if "output file" not in line)
    assert printed == ["[host 0] after", "[host 1] after"]
    assert kinetic_cli(f"jobs logs {job_id} --tail 0") == ""
    assert kinetic_cli(f"jobs logs {job_id} --tail 99") == kinetic_cli(f"jobs logs {job_id}")


DEBUGGED = """\
import helper

def main():
    rate = 0.125
    doubled = helper.double(rate)
    return doubled
"""


def test_debugger_stops_in_a_persons_own_copy_of_the_files(jobs, kinetic_cli, tmp_path):
    jobs.write("helper.py", "def double(x):\n    twice = 2 * x\n    return twice\n")
    job = jobs.start(DEBUGGED, debug=True, cache=True, hosts=2)
    checkout = shutil.move(jobs.bundle, tmp_path / "checkout")
    configuration = json.loads(kinetic_cli(f"jobs debug {job.files.job_id}"))
    dag_file, helper = f"{checkout}/dag_file.py", f"{checkout}/helper.py"
    assert job.files.result(1, 1) is None
    with Debugger(configuration, {dag_file: 5, helper: 3}) as debugger:
        assert debugger.read_at_breakpoint("rate") == (dag_file, 5, "0.125")
        assert debugger.read_at_breakpoint("twice") == (helper, 3, "0.25")
        assert jobs.result(job) == 0.25
    assert jobs.lines[1:] == ["[host 0] A debugger has attached."]
    assert not jobs.client.store.list("cache")


def start_command(jobs, *words, **options):
    request = jobs.request(int, **options)
    call = CommandCall(words=words, outputs="out", bundle_root=jobs.bundle, base_dir=jobs.bundle)
    job = jobs.client.job(request.identity.job_id())
    jobs.started.append(job)
    asyncio.run(jobs.client.start(job, dataclasses.replace(request, call=call), jobs.notes.append))
    return job


def test_debugger_stops_in_a_commands_script(jobs, kinetic_cli):
    script = jobs.write("fit.py", "import sys\nsteps = int(sys.argv[1])\nsys.exit(steps)\n")
    with pytest.raises(ConfigurationError, match="starts with 'python'"):
        start_command(jobs, "bash", "-c", "true", debug=True)
    job = start_command(jobs, "python", "fit.py", "7", debug=True)
    configuration = json.loads(kinetic_cli(f"jobs debug {job.files.job_id}"))
    with Debugger(configuration, {script: 3}) as debugger:
        assert debugger.read_at_breakpoint("steps") == (str(script), 3, "7")
    with pytest.raises(RemoteError, match="code 7"):
        jobs.result(job)


def test_job_goes_on_if_no_debugger_attaches(jobs, monkeypatch):
    monkeypatch.setattr(prepare, "Launch", functools.partial(prepare.Launch, debug_timeout=1.5))
    assert jobs.run("def main(): return 1", debug=True, processes=2, stall_timeout=0.5) == 1
    assert "No debugger has attached, so the job goes on" in jobs.lines[-1]
