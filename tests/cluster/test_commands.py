"""The job commands, `doctor` and `render`, on real jobs of DAGs and of scripts."""

import json
import os
import signal
import subprocess
import sys
from importlib.metadata import version

import pytest
import yaml

from dev.runs import Run
from dev.stack import wait_for
from tests.cluster.google import PLACE
from tests.cluster.obedient import Obedient, default_connection_changed
from tests.contracts.backends import FOREVER
from tests.jobs import new_identity

# Airflow 3.1 takes no commands from providers.
HAS_COMMANDS = not version("apache-airflow").startswith("3.1.")
KINETIC = ["-m", "airflow", "kinetic"] if HAS_COMMANDS else ["-m", "airflow_provider_kinetic"]
SCRIPT = """
import time
import airflow_provider_kinetic as kinetic

@kinetic.run()
def linger():
    print("lingering")
    time.sleep(600)

print(linger.run_async().job_id)
"""


@pytest.fixture
def connect(monkeypatch, fields, namespace, connections):
    for name, value in connections.items():
        monkeypatch.setenv(name, value)

    def connect(**changes):
        extra = {**fields, "namespace": namespace.name, "kubernetes_conn_id": "direct", **changes}
        monkeypatch.setenv(
            "AIRFLOW_CONN_KINETIC_DEFAULT", json.dumps({"conn_type": "kinetic", "extra": extra})
        )

    connect()
    return connect


def python(airflow, *arguments):
    """Run as a user would beside that Airflow, whose database has the connections."""
    ran = subprocess.run(
        [sys.executable, *arguments], env=airflow.env, capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def test_jobs_of_a_dag_and_of_a_script(airflow, storage, connect, kinetic_cli, tmp_path):
    task = Obedient(airflow, storage)
    (script := tmp_path / "linger.py").write_text(SCRIPT)
    job_id = python(airflow, script).split()[-1]
    task.ready()
    wait_for("its log", lambda: kinetic_cli(f"jobs logs {job_id}") == "lingering\n")
    rows = json.loads(python(airflow, *KINETIC, "jobs", "list", "-o", "json"))
    assert {
        row["job_id"]: [row[name] for name in ("state", "dag", "task", "run")] for row in rows
    } == {
        job_id: ["running", "linger.py", "linger", None],
        task.job_id(): ["running", "deferred", "obey", task.run.run_id],
    }
    assert kinetic_cli(f"jobs cancel {job_id}") == f"{job_id} is stopped.\n"
    assert kinetic_cli(f"jobs status {job_id} -o json")[0]["state"] == "stopped"
    task.tell("end 2")
    assert kinetic_cli(f"jobs logs --follow {task.job_id()}") == "ready\nending\n"
    assert task.result()["attempt"] == 1
    assert task.lines().count("ending") == 1
    assert job_id in kinetic_cli("jobs list --all")


def test_prune_stops_only_the_job_that_nobody_waits_for(airflow, storage, namespace, jobs):
    wanted, orphan = Obedient(airflow, storage), Obedient(airflow, storage, "blocking")
    wanted.ready()
    orphan.ready()
    airflow.stop("triggerer")  # Or its sweeper would be first.
    os.kill(orphan.run.task("obey")["pid"], signal.SIGKILL)
    owner = {
        "dag_id": "deferred",
        "task_id": "obey",
        "run_id": wanted.run.run_id,
        "map_index": "-1",
    }
    foreign = jobs.start(FOREVER, identity=new_identity(owner=owner))
    assert orphan.run.wait() == "failed"
    said = python(airflow, "-m", "airflow_provider_kinetic", "jobs", "prune", "--yes")
    assert f"[1/1] Stop {orphan.job_id()}" in said
    assert f"Leaving {foreign.files.job_id}" in said
    left = {job["metadata"]["labels"]["job-id"] for job in namespace.get("jobs")}
    assert left == {wanted.job_id(), foreign.files.job_id}
    airflow.start("triggerer")
    wanted.end()


def test_doctor_names_what_is_missing_with_its_remedy(connect, kinetic_cli, namespace, monkeypatch):
    connect(target="gke", **PLACE)
    said = kinetic_cli("doctor --accelerator tpu-v6e-8", fails=True)
    assert said.count(" ok ") == 4
    assert "No pool has tpu-v6e-8; run: airflow kinetic pool add --accelerator tpu-v6e-8" in said
    assert "failed" not in kinetic_cli("doctor --accelerator cpu")

    monkeypatch.setenv("AIRFLOW_CONN_DIRECT", namespace.connection(account="default"))
    connect(store="gs://absent", base_image="python:3.9-slim")
    said = kinetic_cli("doctor", fails=True)
    for remedy in (
        "role in deploy/rbac.yaml",
        "gs://absent does not exist; create",
        "has Python 3.9",
    ):
        assert remedy in said


@pytest.mark.whole_cluster
def test_live_accelerators_outside_gke_are_those_of_the_nodes(
    connect, kinetic_cli, namespace, monkeypatch
):
    assert "may not list nodes" in kinetic_cli("accelerators --live", fails=True)
    extra = {"kube_config_path": os.environ["KINETIC_TEST_KUBECONFIG"]}
    monkeypatch.setenv(
        "AIRFLOW_CONN_DIRECT", json.dumps({"conn_type": "kubernetes", "extra": extra})
    )
    first, second = namespace.nodes()
    with namespace.accelerator(first, "tpu-v5litepod-8"):
        rows = kinetic_cli("accelerators --live -o json")
    # The other node has the testbed's eight stand-in GPUs, and no label for their model.
    any_model = dict.fromkeys(["gpu", "gpux2", "gpux4", "gpux8"], second)
    assert {row["accelerator"]: row["on"] for row in rows} == {
        **any_model,
        "tpu-v5litepod-8": first,
    }


def test_rendered_manifest_is_accepted_and_names_no_secret(airflow, namespace):
    said = python(airflow, *KINETIC, "render", "gemma_multi_host", "fine_tune")
    job, service = yaml.safe_load_all(said)
    assert job["spec"]["completions"] == 4
    with_secrets = python(airflow, *KINETIC, "render", "gemma_multi_host", "fetch")
    assert ("kind: Job" in with_secrets, "kaggle_" in with_secrets.lower()) == (True, False)
    items = {"apiVersion": "v1", "kind": "List", "items": [job, service]}
    assert "job.batch/" in namespace.kubectl("create", "--dry-run=server", "-f", "-", body=items)


@pytest.mark.full_size
@pytest.mark.whole_cluster
def test_pool_is_made_for_a_run_and_removed_after_it(airflow, google, namespace):
    with (
        default_connection_changed(airflow, target="gke", namespace=namespace.name, **PLACE),
        namespace.accelerator(namespace.nodes()[0], "tpu-v5litepod-8"),
    ):
        google.become_busy(looks=1)
        run = Run.trigger(airflow, "pool", accelerator="tpu-v5litepod-8")
        name = wait_for("the pool", lambda: next(iter(google.pools()), None))
        assert name.endswith(f"-{google.pools()[name].config.labels['kinetic/run']}")
        assert run.wait() == "success", run.error("create_pool") + run.error("fit")
    assert (run.xcom("create_pool"), google.pools()) == (name, {})
    assert any("DEFERRED" in entry["event"] for entry in run.log("delete_pool"))
    assert sum("DEFERRED" in entry["event"] for entry in run.log("create_pool")) == 2
    assert run.xcom("fit") == pytest.approx(3, abs=0.01)
