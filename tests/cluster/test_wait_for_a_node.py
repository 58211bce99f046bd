"""A long wait for a node. Shorter settings bring about in seconds what ten minutes would."""

import time
from collections import Counter

import pytest

from airflow_provider_kinetic.core.backends.kubernetes import diagnosis, watch
from dev.stack import wait_for
from tests.sizes import IS_FULL_SIZE

TEN_MINUTES = 600
RESOURCES = ("jobs", "pods", "events")


def requests(proxy, kind):
    return Counter(path.rpartition("/")[2] for _, path, each in proxy.requests[:] if each == kind)


def await_watches(proxy):
    wait_for("the watches", lambda: len(proxy.open_streams("watch")) >= len(RESOURCES))


def await_renewals(proxy, resources):
    """Wait for two more watches of each, and return what else was requested meanwhile."""
    await_watches(proxy)
    proxy.requests.clear()
    wait_for("renewals", lambda: all(requests(proxy, "watch")[each] >= 2 for each in resources))
    return set(requests(proxy, ""))


def schedulers_verdict(namespace):
    (pod,) = namespace.get("pods")
    return [condition.get("message") for condition in pod["status"].get("conditions", ())]


@pytest.mark.whole_cluster
def test_job_waits_long_for_a_node_and_says_why_once(jobs, namespace, proxy, monkeypatch):
    if not IS_FULL_SIZE:
        monkeypatch.setattr(watch, "WATCH_SECONDS", 2)
        monkeypatch.setattr(watch, "SILENCE_SECONDS", 3.5)
        # These limit other waits, and must not end this one.
        monkeypatch.setattr(diagnosis, "IMAGE_PULL_TIMEOUT", 0)
        monkeypatch.setattr(diagnosis, "MOUNT_TIMEOUT", 0)
    jobs.connection["kubernetes_conn_id"] = "through_proxy"
    job = jobs.start("def main(): return 'placed'", accelerator="gpu-b200x8")
    assert job.files.latest_record().capacity_timeout > TEN_MINUTES
    with jobs.watching(job) as result:
        wait_for("the reason", lambda: "Waiting for a node" in jobs.notes[-1])
        if IS_FULL_SIZE:
            time.sleep(TEN_MINUTES)
        else:
            # The server ends each watch, which it does once or twice in ten minutes.
            assert await_renewals(proxy, RESOURCES) == set()
            # Now only their silence ends the watches of Jobs and pods.
            monkeypatch.setattr(watch, "WATCH_SECONDS", TEN_MINUTES)
            monkeypatch.setattr(watch, "SILENCE_SECONDS", 2)
            assert await_renewals(proxy, ("jobs", "pods")) == set()

        with proxy.outage():
            wait_for("the outage", lambda: "cannot be seen for now" in jobs.notes[-1])
        await_watches(proxy)

        # The scheduler tries again, and words its refusal differently.
        node, verdict = namespace.nodes()[0], schedulers_verdict(namespace)
        with namespace.cordoned(node) as uncordon, namespace.accelerator(node, "gpu-b200x8"):
            wait_for("another verdict", lambda: schedulers_verdict(namespace) != verdict)
            uncordon()
            assert result() == "placed"
    reasons = [note for note in jobs.notes if note.startswith("Waiting for a node")]
    assert [reason.partition(";")[0] for reason in reasons] == [
        "Waiting for a node: the cluster has none available with gpu-b200x8 that this job may use"
    ]
