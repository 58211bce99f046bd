"""The real scheduler, among nodes that have each kind of labels. No kubelet stands behind them."""

import uuid
from contextlib import contextmanager

import pytest

from dev.stack import wait_for
from tests.cluster.cluster import administrator
from tests.contracts.node_labels import CLUSTERS, TAINTED, setting

ROOM = {"cpu": "8", "memory": "32Gi", "pods": "20", "nvidia.com/gpu": "8"}


@contextmanager
def labelled_nodes(labels_by_job):
    """Register a node for each set of labels, and yield each one's job by the node's name."""
    api, job_by_node = administrator(), {}
    try:
        for job, labels in labels_by_job.items():
            name = f"labelled-{uuid.uuid4().hex[:8]}"
            job_by_node[name] = job
            tainted = ["nvidia.com/gpu", *labels.keys() & TAINTED]
            node = {
                "metadata": {"name": name, "labels": labels | {"kubernetes.io/hostname": name}},
                "spec": {"taints": [{"key": key, "effect": "NoSchedule"} for key in tainted]},
                "status": {"capacity": ROOM, "allocatable": ROOM},
            }
            api.post("/api/v1/nodes", json=node).raise_for_status()
        yield job_by_node
    finally:
        for name in job_by_node:
            api.delete(f"/api/v1/nodes/{name}")


def one_pod_on_each_node(group):
    apart = {"labelSelector": {"matchLabels": {"group": group}}}
    apart["topologyKey"] = "kubernetes.io/hostname"
    spec = {
        "affinity": {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
        },
        # The nodes never become ready, and never confirm that a pod has stopped.
        "tolerations": [
            {"key": f"node.kubernetes.io/{key}", "operator": "Exists"}
            for key in ("not-ready", "unreachable")
        ],
        "terminationGracePeriodSeconds": 0,
    }
    return {"metadata": {"labels": {"group": group}}, "spec": spec}


@pytest.mark.whole_cluster
@pytest.mark.parametrize("name", CLUSTERS)
def test_pod_goes_to_the_right_node_and_no_other(jobs, namespace, name):
    jobs.connection["node_labels"] = setting(name)
    wanted = list(filter(None, CLUSTERS[name]))

    def decided_pods(job):
        pods = namespace.get("pods", labels=f"job-id={job.files.job_id}")
        is_decided = all("PodScheduled" in str(pod["status"]) for pod in pods)
        return pods if len(pods) == 2 and is_decided else None

    with labelled_nodes(CLUSTERS[name]) as job_by_node:
        # A job's second pod would take any other node that it may use.
        started = [
            jobs.start(
                "def main(): pass",
                accelerator=accelerator,
                hosts=2,
                pod_override=one_pod_on_each_node(f"group-{number}"),
            )
            for number, accelerator in enumerate(wanted)
        ]
        for accelerator, job in zip(wanted, started, strict=True):
            pods = wait_for("the scheduler", lambda job=job: decided_pods(job))
            nodes = filter(None, (pod["spec"].get("nodeName") for pod in pods))
            assert [job_by_node.get(node, node) for node in nodes] == [accelerator]
        jobs.stop_all()
