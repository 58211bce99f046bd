"""`kinetic.run` and the job commands, on the local machine."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import traceback
import zipfile
from decimal import Decimal

import pytest

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.cli.definition import main
from airflow_provider_kinetic.core.config import accelerators
from airflow_provider_kinetic.core.gcp.provision import pools
from airflow_provider_kinetic.core.gcp.provision.pools import PoolRequest
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError, RemoteError
from dev.stack import wait_for
from tests.contracts.backends import COMMITS_AND_HANGS, await_commit
from tests.jobs import build_wheel, new_record

FOREVER = "import time\ndef main():\n print('started')\n time.sleep(600)"


@pytest.fixture(autouse=True)
def _connection(jobs, monkeypatch, kinetic_cli):
    extra = {"target": "local", "store": jobs.profile.site.store, "env": {"A_TOKEN": "s3cr3t"}}
    monkeypatch.setenv(
        "AIRFLOW_CONN_KINETIC_DEFAULT", json.dumps({"conn_type": "kinetic", "extra": extra})
    )
    monkeypatch.chdir(jobs.bundle)
    yield
    for handle in kinetic.list_jobs():
        handle.cancel()


def start_script(jobs, text, cwd=None):
    script = jobs.write(
        "script.py", "import airflow_provider_kinetic as kinetic\n" + textwrap.dedent(text)
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, script], cwd=cwd or jobs.folder, **pipes)


@pytest.mark.slow
def test_script_gets_any_value_and_reads_data_from_its_working_directory(jobs):
    (jobs.folder / "input.txt").write_text("text")
    jobs.write("helper.py", "def shout(text): return text.upper()")
    script = start_script(
        jobs,
        """
        import dataclasses
        from airflow_provider_kinetic import Data

        @dataclasses.dataclass
        class Found:
            text: str
            raw: bytes

        @kinetic.run(accelerator="tpu-v5litepod-2x4", backend="pathways", capture_env_vars=["LANG"])
        def read(path):
            import helper
            print("reading")
            (kinetic.output_dir() / "kept").touch()
            return Found(helper.shout(open(path).read()), b"x"), kinetic.output_dir() / "kept"

        found, kept = read(Data("input.txt"))
        print(found == Found("TEXT", b"x"), open(kept).name.count("/outputs/job-"))
        """,
    )
    assert {"reading", "True 1"} <= set(script.communicate()[0].splitlines())


@pytest.mark.slow
def test_ctrl_c_stops_a_blocking_call_and_says_so(jobs):
    # As at a terminal: a process that a shell starts in the background ignores the signal.
    heed = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)"
    with start_script(jobs, f"{FOREVER}\n{heed}\nkinetic.run()(main)()") as script:
        assert "started\n" in iter(script.stdout.readline, "")
        (handle,) = kinetic.list_jobs()
        script.send_signal(signal.SIGINT)
        assert f"{handle.job_id} is stopped." in script.stdout.read()
    assert (handle.status(), kinetic.list_jobs()) == ("stopped", [])


@pytest.mark.slow
def test_remote_exception_keeps_its_type_and_traceback_and_loses_its_secret(jobs):
    source = "import os\ndef main():\n raise KeyError(os.environ['A_TOKEN'])"
    with pytest.raises(KeyError, match=r"(?s)^'\*\*\*'.*dag_file.py\", line 3, in main") as raised:
        kinetic.run()(jobs.load(source))()
    assert isinstance(raised.value, RemoteError)


@pytest.mark.slow
@pytest.mark.parametrize("error", ["SyntaxError('odd')", "HTTPError('', 404, 'odd', {}, None)"])
def test_exception_that_python_prints_from_its_attributes(jobs, error):
    with pytest.raises(RemoteError) as raised:
        kinetic.run()(jobs.load(f"from urllib.error import HTTPError\ndef main(): raise {error}"))()
    assert "odd" in "".join(traceback.format_exception(raised.value, limit=0))


@pytest.mark.slow
def test_live_job_elsewhere_is_neither_judged_nor_pruned(jobs, kinetic_cli):
    jobs.client.job("job-1").files.write_record(new_record(place="the namespace team"))
    assert "nothing to prune" in kinetic_cli("jobs prune --older-than 0")
    assert "job-1 is in the namespace team" in kinetic_cli("jobs logs -f job-1", fails=True)


@pytest.mark.slow
def test_call_works_inside_a_running_loop_as_in_a_notebook(jobs, monkeypatch):
    monkeypatch.chdir(jobs.bundle)
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    exec(compile("def double(x): return 2 * x", "<cell>", "exec"), cell := {"__name__": "__main__"})

    async def notebook():
        return kinetic.run()(cell["double"])(21)

    assert asyncio.run(notebook()) == 42


@pytest.mark.slow
def test_handle_outlives_its_caller(jobs):
    job_id = kinetic.run()(jobs.load(FOREVER)).run_async().job_id
    handle = kinetic.attach(job_id)
    with pytest.raises(TimeoutError, match="has not ended after"):
        handle.result(timeout=2)
    assert (handle.status(), [each.job_id for each in kinetic.list_jobs()]) == ("running", [job_id])
    assert wait_for("the stored log", handle.logs) == "started\n"
    handle.cancel()
    with pytest.raises(KineticError, match="was cancelled"):
        handle.result()


def test_mistakes_are_named_before_any_job_starts(jobs):
    with pytest.raises(ConfigurationError, match="did you mean 'accelerator'"):
        kinetic.run(acelerator="cpu")
    with pytest.raises(TypeError, match="too many positional"):
        kinetic.run()(jobs.load(FOREVER))(1)
    with pytest.raises(ConfigurationError, match=r"no job '\.\./x'"):
        kinetic.attach("../x")


@pytest.mark.slow
def test_prune_removes_old_job_files_and_never_outputs(jobs, kinetic_cli):
    source = "import airflow_provider_kinetic as k\ndef main(): (k.output_dir() / 'model').touch()"
    done, live = (kinetic.run()(jobs.load(text)).run_async() for text in (source, FOREVER))
    done.result()
    assert "nothing to prune" in kinetic_cli("jobs prune --older-than 1")
    assert done.job_id in kinetic_cli("jobs prune --older-than 0 --dry-run")
    assert done.status() == "success"
    kinetic_cli("jobs prune --older-than 0 --yes")
    states = {row["job_id"]: row["state"] for row in kinetic_cli("jobs list --all -o json")}
    assert states == {live.job_id: "running", done.job_id: "success, pruned"}
    assert jobs.client.store.exists(f"outputs/{done.job_id}/model")


@pytest.mark.slow
def test_prune_removes_a_finished_job_that_its_script_never_collected(jobs, kinetic_cli):
    forgotten = kinetic.run()(jobs.load("def main(): pass")).run_async()
    wait_for("its end", lambda: forgotten.status() == "success")
    assert "nothing to prune" in kinetic_cli("jobs prune")
    assert forgotten.job_id in kinetic_cli("jobs prune --older-than 0 --yes")
    assert not asyncio.run(jobs.client.backend.find(None))
    assert not jobs.client.store.list("jobs")


@pytest.mark.slow
def test_prune_removes_the_sources_inputs_and_folders_that_no_kept_job_uses(jobs, kinetic_cli):
    store = jobs.client.store
    for edit in range(3):
        kinetic.run()(jobs.load(f"def main(): return {edit}"))()
    live = kinetic.run()(jobs.load(FOREVER)).run_async()
    for key in (f"data/{'a' * 64}/x", f"data/{'b' * 64}/x", "data/corpus/x", "sources/mine.zip"):
        store.write(key, b"")
    jobs.client.job(live.job_id).files.mark_used(f"data/{'b' * 64}")
    store.make_folder("jobs/job-0/attempt-1/log-0")
    assert "source zip" not in kinetic_cli("jobs prune --older-than 1 --dry-run")
    kinetic_cli("jobs prune --older-than 0 --yes")
    assert [folder.name for folder in store.root.glob("jobs/*")] == [live.job_id]
    assert {folder.name for folder in store.root.glob("data/*")} == {"b" * 64, "corpus"}
    (in_use,) = store.list("sources").keys() - {"sources/mine.zip"}
    assert "time.sleep(600)" in zipfile.ZipFile(store.root / in_use).read("dag_file.py").decode()


def test_prune_leaves_sources_while_a_job_that_does_not_name_its_own_may_run(jobs, kinetic_cli):
    jobs.client.store.write(source := f"sources/{'a' * 64}.zip", b"")
    jobs.client.job("job-1").files.write_record(new_record(place="the namespace team"))
    assert "job-1 does not say which it needs" in kinetic_cli("jobs prune --older-than 0 --yes")
    assert jobs.client.store.exists(source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("attempts/000001.json", b'{"version": 1, "job_id": "jo'),
        ("attempts/000001.json", b'{"version": 99}'),
        ("attempts/000001.json", b"\xff\x00"),
        ("attempt-1/outcome.json", b""),
    ],
)
def test_damaged_file_of_one_job_is_named_and_hides_no_other(
    jobs, kinetic_cli, capsys, name, damage
):
    good = kinetic.run()(jobs.load("def main(): pass")).run_async()
    good.result()
    bad = kinetic.run()(jobs.load(FOREVER)).run_async()
    jobs.client.store.write(f"jobs/{bad.job_id}/{name}", damage)
    assert kinetic.list_jobs() == []
    assert (
        f"Skipping {bad.job_id}: {jobs.client.store.uri}/jobs/{bad.job_id}/{name}"
        in capsys.readouterr().err
    )
    assert [row["job_id"] for row in kinetic_cli("jobs list --all -o json")] == [good.job_id]
    assert "is stopped" in kinetic_cli(f"jobs cancel {bad.job_id}")
    assert not asyncio.run(jobs.client.backend.find(None))
    assert good.job_id in kinetic_cli("jobs prune --older-than 0 --yes")


@pytest.mark.slow
def test_stray_files_in_the_store_change_nothing(jobs, kinetic_cli):
    handle = kinetic.run()(jobs.load("def main(): print('said'); return 5")).run_async()
    handle.result()
    for folder in [path for path in jobs.client.store.root.rglob("*") if path.is_dir()]:
        (folder / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
        (folder / "Thumbs.db").touch()
    assert (handle.logs(), handle.result()) == ("said\n", 5)
    assert [row["state"] for row in kinetic_cli("jobs list --all -o json")] == ["success"]
    kinetic_cli("jobs prune --older-than 0 --yes")
    assert not (jobs.client.store.root / "jobs" / handle.job_id).exists()


@pytest.mark.slow
@pytest.mark.parametrize("cursor", [b'{"version": 1, "li', b'{"version": 1, "lines": []}'])
def test_damaged_log_cursor_costs_no_result(jobs, cursor):
    job = jobs.start("def main(): print('said'); return 5")
    job.files.store.write(job.files.cursor_key(1, "test"), cursor)
    assert jobs.result(job) == 5
    assert ("cursor-test.json is damaged" in jobs.lines[0], jobs.lines[1:]) == (True, ["said"])


@pytest.mark.slow
def test_cancel_and_status_say_where_the_last_commit_is(jobs, kinetic_cli):
    handle = kinetic.run()(jobs.load(COMMITS_AND_HANGS)).run_async(False)
    await_commit(job := jobs.client.job(handle.job_id))
    where = f"last commit, number 1, is in {job.files.default_output_uri}"
    assert where in kinetic_cli(f"jobs cancel {handle.job_id}")
    assert where in kinetic_cli(f"jobs status {handle.job_id} -o json")[0]["reason"]


@pytest.mark.slow
def test_preempt_command_restarts_a_running_job_and_refuses_any_other(jobs, kinetic_cli):
    source = """
        import os, time
        import airflow_provider_kinetic as kinetic
        def main():
            kinetic.commit()
            time.sleep(600 if os.environ["KINETIC_ATTEMPT"] == "1" else 0)
            return os.environ["KINETIC_ATTEMPT"]
    """
    handle = kinetic.run()(jobs.load(source)).run_async()
    await_commit(jobs.client.job(handle.job_id))
    assert "is preempted, and restarts" in kinetic_cli(f"jobs preempt {handle.job_id}")
    wait_for("its end", lambda: handle.status() == "preempted")
    assert handle.result() == "2"
    assert "Only a running job" in kinetic_cli(f"jobs preempt {handle.job_id}", fails=True)


@pytest.mark.slow
def test_commit_of_a_job_that_died_unwatched_outlasts_prune(jobs, kinetic_cli):
    handle = kinetic.run()(jobs.load(COMMITS_AND_HANGS)).run_async(True)
    wait_for("its end", lambda: handle.status() == "failed")
    assert "jobs cancel" in kinetic_cli(f"jobs status {handle.job_id} -o json")[0]["reason"]
    kinetic_cli("jobs prune --older-than 0 --yes")
    assert jobs.client.store.read(f"outputs/{handle.job_id}/shard-0") == b"committed"


@pytest.mark.slow
def test_list_counts_a_move_as_a_restart(jobs, kinetic_cli):
    jobs.client.job("job-1").files.write_record(new_record(attempt=4, preemptions=1, moves=2))
    assert [row["restarts"] for row in kinetic_cli("jobs list --all -o json")] == [3]


@pytest.mark.slow
def test_result_that_is_not_json_says_how_to_read_it(jobs, capsys):
    handle = kinetic.run()(jobs.load("def main(): return 1j")).run_async()
    handle.result()
    main(["jobs", "result", handle.job_id])
    assert f"kinetic.attach({handle.job_id!r}).result()" in capsys.readouterr().err
    assert kinetic.attach(handle.job_id).result() == 1j


@pytest.mark.slow
def test_name_with_markup_or_terminal_codes_stays_text(jobs, kinetic_cli):
    function = jobs.load(FOREVER)
    function.__name__ = "[bold]a\x1b[31m"
    kinetic.run()(function).run_async()
    assert "[bold]a [31m" in kinetic_cli("jobs list")


@pytest.mark.slow
def test_config_gives_each_source_and_no_secret(kinetic_cli, monkeypatch):
    assert "s3cr3t" not in kinetic_cli("config -o yaml")
    monkeypatch.delenv("AIRFLOW_CONN_KINETIC_DEFAULT")
    monkeypatch.setenv("KINETIC_PROJECT", "mine")
    rows = {
        row["setting"]: (row["value"], row["source"])
        for row in kinetic_cli("config --zone z -o json")
    }
    monkeypatch.delenv("KINETIC_PROJECT")
    assert (rows["project"], rows["zone"]) == (("mine", "KINETIC_PROJECT"), ("z", "argument"))
    assert rows["store"] == ("gs://mine-kn-kinetic-cluster-jobs", "default")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("jobs status job-0", "There is no job 'job-0'"),
        ("jobs list --conn-id absent", "There is no connection 'absent'"),
        ("jobs prune --older-than -1", "0 or more"),
        ("pool list", "needs a connection with the target 'gke'"),
        ("pool add --accelerator v6e-16 --min-nodes 1", "all 4 of its nodes or none"),
        ("pool add --accelerator l4 --spot --reservation r", "keep one of them"),
        ("pool add --accelerator h100x2", "use spot, flex-start or a reservation"),
        ("pool add --accelerator h10", "did you mean"),
        ("init --conn-id new", "give --project"),
    ],
)
@pytest.mark.slow
def test_mistake_gets_a_remedy_and_no_traceback(kinetic_cli, line, expected):
    assert expected in kinetic_cli(line, fails=True)


def test_every_accelerators_pool_is_read_back_as_that_accelerator(kinetic_cli):
    from google.cloud.container_v1 import NodePool

    assert [
        row["accelerator"] for row in kinetic_cli("accelerators -o json")
    ] == accelerators.names()[1:]
    on_google = [each for each in accelerators.all_shapes() if pools.machine_type(each)]
    assert len(on_google) > 70
    for hardware in on_google:
        if hardware.label != "tpu7x" or hardware.hosts == 1:
            assert (
                pools.pool_accelerator(
                    NodePool(PoolRequest(name="a", hardware=hardware, reservation="mine").fields())
                )
                == hardware
            )


@pytest.mark.slow
def test_doctor_runs_a_job_on_the_local_machine_and_asks_first(
    jobs, kinetic_cli, monkeypatch, tmp_path
):
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_FIND_LINKS", str(build_wheel(tmp_path / "wheels", "six", "1").parent))
    monkeypatch.setattr("builtins.input", lambda _: "no")
    assert "Nothing was changed" in kinetic_cli("doctor --run", fails=True)
    assert kinetic_cli("jobs list --all -o json") == []
    rows = kinetic_cli("doctor --run --yes -o json")
    assert [row["result"] for row in rows if row["check"].startswith("job")] == ["ok"] * 5
    details = {row["check"]: row["detail"] for row in rows}
    assert "Airflow's database cannot be used" in details["sweeper"]
    assert f"access of {socket.gethostname()} were tested" in details["other machines"]


@pytest.mark.parametrize("executor", ["LocalExecutor", "CeleryExecutor"])
def test_commands_say_that_the_connection_is_missing(kinetic_cli, monkeypatch, capsys, executor):
    with monkeypatch.context() as patch:
        patch.delenv("AIRFLOW_CONN_KINETIC_DEFAULT")
        patch.setenv("AIRFLOW__CORE__EXECUTOR", executor)
        patch.setenv("AIRFLOW__KINETIC__SWEEPER", "False")
        main(["jobs", "list"])
        assert "no connection 'kinetic_default', so this is about local" in capsys.readouterr().err
        said = kinetic_cli("doctor", fails=executor != "LocalExecutor")
    assert ("check its spelling" in said) == (executor != "LocalExecutor")
    assert "sweeper is off" in said


@pytest.mark.parametrize("name", ["gpu", "gpu-l40s", "gpu-h200"])
def test_pool_of_a_machine_that_google_lacks_is_refused(name):
    with pytest.raises(ConfigurationError, match="Google has no such machine"):
        PoolRequest(name="a", hardware=accelerators.parse(name))


@pytest.mark.slow
def test_cached_call_gives_the_pickled_value_to_a_later_run_of_the_script(jobs):
    source = """
        import uuid

        @kinetic.run(cache=True)
        def draw():
            return uuid.uuid4()

        print(repr(draw()))
    """
    first, second = (start_script(jobs, source, jobs.bundle).communicate()[0] for _ in range(2))
    assert ("Cache miss" in first, "Cache hit" in second) == (True, True)
    assert first.splitlines()[-1] == second.splitlines()[-1]
    assert second.splitlines()[-1].startswith("UUID(")


@pytest.mark.slow
def test_cache_hit_keeps_the_types_and_the_command_prints_plain_json(jobs, kinetic_cli):
    source = "from decimal import Decimal\ndef main(): return Decimal('9.5'), {2}"
    jobs.run(source, cache=True)
    hit = jobs.start(source, cache=True).files
    assert hit.latest_record().origin
    assert kinetic.attach(hit.job_id).result() == (Decimal("9.5"), {2})
    assert json.loads(kinetic_cli(f"jobs result {hit.job_id}")) == ["9.5", [2]]


@pytest.mark.slow
def test_result_whose_pickle_does_not_load_still_has_its_types(jobs):
    source = "from decimal import Decimal\ndef main(): return Decimal('9.5'), {2}"
    handle = kinetic.run()(jobs.load(source)).run_async()
    handle.result()
    jobs.client.store.write(jobs.client.job(handle.job_id).files.value_key(1), b"damaged")
    assert handle.result() == (Decimal("9.5"), {2})


LOGS = """
import logging, sys
import airflow_provider_kinetic as kinetic
logging.basicConfig(filename=LOG, filemode="w", level=logging.INFO, format="%(message)s")
@kinetic.run()
def main(): logging.info("job")
logging.info("a line before the job")
main()
logging.info("a line after the job")
"""


@pytest.mark.slow
def test_scripts_own_log_file_keeps_its_lines(tmp_path):
    log = tmp_path / "train.log"
    (script := tmp_path / "project" / "train.py").parent.mkdir()
    script.write_text(LOGS.replace("LOG", repr(str(log))))
    env = os.environ | {"AIRFLOW_HOME": str(tmp_path / "home")}
    subprocess.run([sys.executable, script], cwd=script.parent, env=env, check=True)
    lines = [line for line in log.read_text().splitlines() if line != "job"]
    assert lines == ["a line before the job", "a line after the job"]
