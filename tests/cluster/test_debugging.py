"""Looking into a real pod: its debugger, its stacks, a command in it, and what it uses."""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

from airflow_provider_kinetic.core.reports import resources
from dev.stack import wait_for
from tests.debugger import Debugger

KINETIC = [sys.executable, "-m", "airflow_provider_kinetic", "jobs"]
DEBUGGED = """\
import os, time
import airflow_provider_kinetic as kinetic
def main():
    rate = 0.125
    held = b"x" * 200 * 2**20
    while not os.path.exists("end"): time.sleep(0.1)
    (kinetic.output_dir() / "model.bin").write_text(open("end").read())
"""


@pytest.fixture
def person(jobs, monkeypatch, tmp_path):
    """A terminal with Airflow's connection, and an administrator's own kubeconfig."""
    connection = json.dumps({"conn_type": "kinetic", "extra": jobs.connection})
    monkeypatch.setenv("AIRFLOW_CONN_KINETIC_DEFAULT", connection)
    monkeypatch.chdir(tmp_path)
    return {**os.environ, "KUBECONFIG": os.environ["KINETIC_TEST_KUBECONFIG"]}


@pytest.mark.full_size
@pytest.mark.whole_cluster
def test_person_debugs_a_pod_with_rights_that_airflow_lacks(
    jobs, namespace, person, kinetic_cli, tmp_path
):
    with namespace.accelerator(namespace.nodes()[0], "gpu-a100x4"):
        job = jobs.start(DEBUGGED, debug=True, accelerator="gpu-a100x4", memory="1Gi")
        job_id, dag_file = job.files.job_id, jobs.bundle / "dag_file.py"
        command = [*KINETIC, "debug", job_id]
        with ExitStack() as cleanup:
            cli = cleanup.enter_context(
                subprocess.Popen(command, env=person, stdout=subprocess.PIPE)
            )
            cleanup.callback(cli.terminate)  # After a failure, it would wait for the job for ever.
            configuration = json.loads(b"".join(iter(cli.stdout.readline, b"}\n")) + b"}")
            with Debugger(configuration, {dag_file: 5}) as debugger:
                assert debugger.read_at_breakpoint("rate") == (str(dag_file), 5, "0.125")
            # The loop of that line is now and then caught inside its call of `exists`.
            stack = kinetic_cli(f"jobs stack {job_id}")
            assert re.search(r"host 0 (is|waits in `exists`) at dag_file\.py:6", stack)

            def idle_note():
                return asyncio.run(
                    resources.read(job.files, [job.files.latest_record()])
                ).idle_note()

            assert wait_for("samples", idle_note).startswith(
                "3 of 4 GPUs (GPU 1, GPU 2, GPU 3) sat"
            )
            script = "echo $KINETIC_ACCELERATOR > draft; mv draft end"
            subprocess.run(
                [*KINETIC, "exec", job_id, "--", "sh", "-c", script], env=person, check=True
            )
            jobs.result(job)
            assert cli.wait(30) == 0
    kinetic_cli(f"jobs download {job_id} copy")
    assert (tmp_path / "copy" / "model.bin").read_text() == "gpu-a100x4\n"
    used = asyncio.run(resources.read(job.files, [job.files.latest_record()]))
    assert 200 * 2**20 < used.figures("memory").peak < 600 * 2**20
    assert used.figures("memory").limit == 2**30
    assert used.figures("utilisation").mean == pytest.approx(80 / 4)
    [role] = namespace.get("roles")
    granted = {resource for rule in role["rules"] for resource in rule["resources"]}
    assert not granted & {"pods/exec", "pods/portforward", "*"}
