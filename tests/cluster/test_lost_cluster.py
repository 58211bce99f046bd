"""A job whose hosts have stored their results is collected without its cluster."""

import json
import socket

import pytest

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.core.monitor import job as monitor
from airflow_provider_kinetic.exceptions import RemoteError
from dev.stack import free_port, wait_for
from tests.cluster.obedient import Obedient
from tests.cluster.test_locations import UNTIL_TOLD
from tests.contracts.backends import next_try
from tests.jobs import new_identity


@pytest.fixture
def lose_cluster(jobs, namespace, google, monkeypatch):
    """Yield a function after which new clients find the cluster refusing, silent or deleted."""
    usual = dict(jobs.connection)
    with socket.create_server(("127.0.0.1", 0)) as silent:

        def lose(how):
            if how == "deleted":
                jobs.connection["cluster"] = "absent"
            else:
                port = silent.getsockname()[1] if how == "silent" else free_port()
                lost = namespace.connection(f"http://127.0.0.1:{port}")
                monkeypatch.setenv("AIRFLOW_CONN_DIRECT", lost)
            connection = json.dumps({"conn_type": "kinetic", "extra": jobs.connection})
            monkeypatch.setenv("AIRFLOW_CONN_KINETIC_DEFAULT", connection)

        monkeypatch.setattr(monitor, "RELEASE_TIMEOUT", 2)
        yield lose
    jobs.connection = usual
    jobs.started.clear()
    namespace.kubectl("delete", "jobs", "--all")


def await_results(job, hosts=1):
    for host in range(hosts):
        wait_for("a result", lambda host=host: job.files.result(1, host), 240)


@pytest.mark.first_case_only
@pytest.mark.parametrize("how", ["refusing", "silent", "deleted"])
def test_result_that_nobody_has_settled_is_collected(request, jobs, lose_cluster, kinetic_cli, how):
    if how == "deleted":
        request.getfixturevalue("gke_jobs")
    identity, source = new_identity(), "def main():\n print('done')\n return 7"
    job = jobs.start(source, identity=identity, hosts=2)
    await_results(job, hosts=2)
    lose_cluster(how)
    assert kinetic_cli(f"jobs result {job.files.job_id}") == "7\n"
    handle = kinetic.attach(job.files.job_id)
    assert (handle.status(), job.files.outcome(1)) == ("success", None)
    assert jobs.run(source, identity=next_try(identity), hosts=2) == 7
    assert "[host 1] done" in jobs.lines
    assert (handle.result(timeout=60), job.files.latest_record().attempt) == (7, 1)


def test_error_is_collected(jobs, lose_cluster):
    job = jobs.start("def main(): raise ValueError('a bad batch')")
    await_results(job)
    lose_cluster("refusing")
    with pytest.raises(RemoteError, match="a bad batch"):
        kinetic.attach(job.files.job_id).result(timeout=60)


@pytest.mark.full_size
def test_restarted_job_ends_after_its_cluster_is_lost(jobs, namespace, proxy, storage):
    jobs.connection["kubernetes_conn_id"] = "through_proxy"
    order = new_identity().slot
    job = jobs.start(UNTIL_TOLD, order)
    with jobs.watching(job) as result:
        namespace.evict(namespace.pod(job.files.job_id))
        namespace.pod(job.files.job_id, attempt=2)
        with proxy.outage():
            storage.bucket.write(order, b"")
            assert result() == 2


def test_tasks_succeed_without_their_cluster_and_the_sweeper_tidies_up(airflow, storage, proxy):
    tasks = [Obedient(airflow, storage, mode, conn="proxied") for mode in ("deferred", "blocking")]
    for task in tasks:
        task.ready()
    with proxy.outage():
        for task in tasks:
            task.tell("end")
        assert [task.result()["attempt"] for task in tasks] == [1, 1]
