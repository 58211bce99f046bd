"""An Airflow with teams, several triggerers and an XCom backend of its own.

The team `stored` has its connections in the database, and `ambient` in the environment.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from dev.runs import Run
from dev.stack import Stack, wait_for
from tests.examples import PARSE_ONCE
from tests.testbed.minio import Minio

HERE = Path(__file__).parent
TEAMS = ("stored", "ambient")

pytestmark = [
    pytest.mark.full_size,
    pytest.mark.skipif(
        version("apache-airflow").startswith(("3.1.", "3.2.")), reason="A triggerer has no team."
    ),
]


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with Minio(tmp_path_factory.mktemp("minio")) as running:
        yield running


def command(env, *arguments):
    return subprocess.check_output([sys.executable, "-m", "airflow", *arguments], env=env)


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, minio):
    def connections(team):
        extra = {"target": "local", "store": f"s3://jobs/{team}", "aws_conn_id": "minio"}
        kinetic = {"conn_type": "kinetic", "extra": extra | {"env": minio.env}}
        return {"kinetic_default": kinetic, "minio": minio.connection()}

    folder, bundles = tmp_path_factory.mktemp("teams"), []
    for team in TEAMS:
        path = str(shutil.copytree(HERE / "teams", folder / team))
        kind = "airflow.dag_processing.bundles.local.LocalDagBundle"
        bundles += [{"name": team, "classpath": kind, "kwargs": {"path": path}, "team_name": team}]
    env = PARSE_ONCE | {
        "AIRFLOW__CORE__MULTI_TEAM": "true",
        "AIRFLOW__CORE__XCOM_BACKEND": "home_made.InFiles",
        "PYTHONPATH": str(HERE / "config"),
    }
    for name, fields in connections("ambient").items():
        env[f"AIRFLOW_CONN__AMBIENT___{name.upper()}"] = json.dumps(fields)
    stack = Stack(folder / "home", folder, env=env)
    command(stack.env, "db", "migrate")
    for team in TEAMS:
        command(stack.env, "teams", "create", team)
    stack.env["AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST"] = json.dumps(bundles)
    with stack:
        for name, fields in connections("stored").items():
            body = fields | {"connection_id": name, "extra": json.dumps(fields["extra"])}
            stack.request("POST", "/connections", body | {"team_name": "stored"})
        for team in TEAMS:
            stack.start("triggerer", team, "--team-name", team)
        yield stack


def start(airflow, dag_id, folder):
    run = Run.trigger(airflow, dag_id, folder=str(folder))
    wait_for("the job", lambda: (folder / "pid").exists() or run.final_state(), timeout=300)
    return run, Path("/proc", (folder / "pid").read_text())


def triggerers_log(airflow):
    return "".join((airflow.home / f"{name}.log").read_text() for name in ("triggerer", *TEAMS))


@pytest.mark.parametrize("team", TEAMS)
def test_abandoned_job_is_stopped_its_commit_copied_once_and_its_tab_opens(airflow, tmp_path, team):
    run, process = start(airflow, f"{team}_blocking", tmp_path)
    os.kill(run.task("obey")["pid"], signal.SIGKILL)
    assert run.wait() == "failed"
    wait_for("the job to stop", lambda: not process.exists())
    job = run.tab("obey")
    assert job["reason"].endswith("its task failed or was marked as failed.")
    copied = f"last commit, number 1, is in s3://jobs/{team}/outputs/{job['id']}"
    wait_for("the commit", lambda: copied in triggerers_log(airflow))
    assert len(run.outputs("obey")) == 100

    def is_settled():
        said = json.loads(airflow.request("GET", "/variables/kinetic_sweeper")["value"])
        return said["settled_until"] > (tmp_path / "pid").stat().st_mtime

    wait_for("the sweepers to finish", is_settled, timeout=240)
    assert triggerers_log(airflow).count("The Kinetic sweeper has started") == 3
    assert triggerers_log(airflow).count(copied) == 1


@pytest.mark.parametrize(("team", "state"), [("ambient", "deferred"), ("stored", "running")])
def test_task_waits_in_a_triggerer_only_if_that_has_its_connections(airflow, tmp_path, team, state):
    run, _ = start(airflow, f"{team}_deferred", tmp_path)
    wait_for("the job's lines", lambda: "Commit 1 is stored" in str(run.job_lines("obey")))
    assert run.task("obey")["state"] == state
    assert ("and not from the database" in str(run.log("obey"))) == (team == "stored")

    def on_the_page():
        jobs = airflow.request("GET", "/kinetic/jobs/view")["jobs"]
        return [(job["run_id"], job["state"]) for job in jobs]

    wait_for("the page to show it", lambda: on_the_page() == [(run.run_id, "running")])
    (tmp_path / "end").touch()
    assert run.wait() == "success"


def test_commands_use_a_teams_connection_and_doctor_finds_the_sweeper(airflow):
    said = command(airflow.env, "kinetic", "doctor", "--team-name", "stored", "-o", "json")
    results = {row["check"]: row["result"] for row in json.loads(said[said.index(b"[\n") :])}
    assert {results[name] for name in ("store", "lifecycle", "sweeper")} == {"ok"}


def test_home_made_xcom_backend_hinders_neither_a_retry_nor_the_next_task(airflow, tmp_path):
    run = Run.trigger(airflow, "stored_retried", folder=str(tmp_path))
    assert run.wait() == "success", run.error("flaky", 2) or run.error("read")
    assert run.task("flaky")["try_number"] == 2


def test_what_a_lost_connection_keeps_from_being_stopped_is_logged_and_stopped_later(
    airflow, tmp_path
):
    run, process = start(airflow, "stored_blocking", tmp_path)
    job_id, path = run.pointer("obey")["job_id"], "/connections/kinetic_default"
    connection = airflow.request("GET", path)
    airflow.request("DELETE", path)
    os.kill(run.task("obey")["pid"], signal.SIGKILL)
    wait_for("the warning", lambda: f"{job_id} may still run" in triggerers_log(airflow))
    assert "jobs prune --conn-id 'kinetic_default' --team-name stored" in triggerers_log(airflow)
    view = f"/kinetic/dags/{run.dag_id}/view"
    notice = airflow.request("GET", view, run_id=run.run_id, task_id="obey")["notice"]
    assert "The API server needs the connections that workers have" in notice

    for name in ("triggerer", *TEAMS):
        airflow.stop(name)
    airflow.request("POST", "/connections", connection)
    assert process.exists()
    airflow.start("triggerer")
    wait_for("the job to stop", lambda: not process.exists())


def test_airflow_starts_and_tasks_run_if_the_private_names_have_gone(tmp_path):
    shutil.copytree(HERE / "teams", tmp_path / "plain")
    (plugins := tmp_path / "home" / "plugins").mkdir(parents=True)
    (plugins / "moved.py").write_text(
        "from airflow_provider_kinetic.airflow_support.server_names import MODULES\n"
        "MODULES.update(dict.fromkeys(MODULES, 'airflow.gone'))\n"
    )
    (tmp_path / "end").touch()
    with Stack(tmp_path / "home", tmp_path / "plain", env=PARSE_ONCE) as airflow:
        assert Run.trigger(airflow, "plain_deferred", folder=str(tmp_path)).wait() == "success"
    assert "The Kinetic tab is off" in (airflow.home / "api-server.log").read_text()
    assert "The Kinetic sweeper is off" in (airflow.home / "triggerer.log").read_text()
