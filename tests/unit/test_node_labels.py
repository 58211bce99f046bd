"""Each kind of node labels, and the connection's pod_override. tests/cluster has a scheduler."""

import dataclasses
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_kinetic.core.backends.kubernetes import manifest, node_labels
from airflow_provider_kinetic.core.backends.kubernetes.diagnosis import diagnose
from airflow_provider_kinetic.core.backends.kubernetes.node_labels import NODE_LABELS
from airflow_provider_kinetic.core.config import node_selectors
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.monitor.outcome import capacity_failure
from airflow_provider_kinetic.exceptions import ConfigurationError
from tests.contracts.node_labels import CLUSTERS, MAP, setting
from tests.jobs import new_record
from tests.manifests import GKE, JOB, submission, unplaced


def connection(**fields):
    fields = {"target": "kubernetes", "store": "s3://jobs", **fields}
    return ConnectionConfig.from_fields("test", fields, Path())


def template(conn, **options):
    return manifest.job(dataclasses.replace(submission(**options), conn=conn))["spec"]["template"]


def test_every_setting_is_registered_and_has_a_cluster():
    assert set(NODE_LABELS) == set(CLUSTERS) == {*node_selectors.NAMES, "map"}


@pytest.mark.parametrize("name", CLUSTERS)
def test_node_is_known_by_its_labels(name):
    nodes = [
        {
            "metadata": {"name": key, "labels": labels},
            "status": {"capacity": {"nvidia.com/gpu": "5"}},
        }
        for key, labels in CLUSTERS[name].items()
        if key
    ]
    labels = node_labels.of_connection(connection(node_labels=setting(name)))
    found = node_labels.offers_of(nodes, labels)
    assert {each.name: (each.hardware.name, each.options) for each in found} == {
        key: (f"{key.removesuffix(':spot')}x4", {"spot": True} if ":" in key else {})
        for key in filter(None, CLUSTERS[name])
    }


@pytest.mark.parametrize(
    ("labels", "options", "expected"),
    [
        ("gke", {"accelerator": "gpu-l40s"}, "'gke' cannot provide gpu-l40s;.*set node_labels"),
        ("karpenter", {"accelerator": "tpu-v6e-8"}, "cannot provide tpu-v6e-8"),
        ("karpenter", {"accelerator": "gpu-a40"}, "gpu-a40; EC2 has t4"),
        ("eks-auto", {"flex_start": True}, "'eks-auto' cannot provide flex_start="),
        ("eks-auto", {"reservation": "mine"}, "reservation='mine'; give the id"),
        ("nvidia", {"reservation": "cr-01"}, "cannot provide reservation="),
        ("nvidia", {"accelerator": "h100-megax8"}, "cannot provide gpu-h100-megax8"),
        (MAP, {"accelerator": "t4x2"}, "gpu-t4x2; add 'gpu-t4' to the map"),
        (MAP, {"accelerator": "a100", "spot": True}, "add 'gpu-a100:spot' to the map"),
    ],
)
def test_option_that_the_cluster_cannot_honour_is_refused_at_once(jobs, labels, options, expected):
    # The store does not exist, so a refusal after the first upload would have another message.
    jobs.connection = {"target": "kubernetes", "store": "s3://absent", "node_labels": labels}
    jobs.connection["env"] = {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    with pytest.raises(ConfigurationError, match=expected):
        jobs.prepare("def main(): pass", **options)


def test_autopilot_needs_a_model():
    with pytest.raises(ConfigurationError, match="gpux4 on Autopilot; name a model"):
        manifest.job(submission(accelerator="gpux4"), is_autopilot=True)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("gke", {"safe-to-evict"}),
        ("karpenter", {"do-not-disrupt"}),
        ("eks-auto", {"do-not-disrupt"}),
        ("nvidia", {"safe-to-evict", "do-not-disrupt"}),
        (MAP, {"safe-to-evict", "do-not-disrupt"}),
    ],
)
def test_any_gpu_needs_no_label_and_is_kept_from_eviction(labels, expected):
    pod = template(connection(node_labels=labels), accelerator="gpux3")
    assert {key.split("/")[1] for key in pod["metadata"]["annotations"]} == {*expected, "task_id"}
    assert pod["spec"]["nodeSelector"] == {}
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "3"}


def test_reservation_on_ec2():
    pod = template(connection(node_labels="eks-auto"), reservation="cr-56fa")
    assert pod["spec"]["nodeSelector"] == {
        "karpenter.sh/capacity-type": "reserved",
        "eks.amazonaws.com/capacity-reservation-id": "cr-56fa",
    }


DECLINED = "FailedScheduling", "Failed to schedule pod, "


@pytest.mark.parametrize(
    ("labels", "events", "reason", "remedy"),
    [
        ("karpenter", [("Nominated", "Pod should schedule on: nodeclaim/a")], "is scaling up", ""),
        (
            "eks-auto",
            [
                ("Nominated", "Pod should schedule on: nodeclaim/a"),
                (DECLINED[0], f'{DECLINED[1]}all available instance types exceed limits for "a"'),
                (DECLINED[0], "0/3 nodes are available: 3 Insufficient nvidia.com/gpu."),
            ],
            "a NodePool has reached its limits",
            "raise the NodePool's limits",
        ),
        (
            "karpenter",
            [
                (
                    DECLINED[0],
                    f'{DECLINED[1]}incompatible with nodepool "a", '
                    'daemonset overhead={"cpu":"1"}, '
                    "did not tolerate taint team=ml:NoSchedule",
                )
            ],
            'adds none: incompatible with nodepool "a", did not tolerate taint team=ml',
            "add a node pool",
        ),
        ("nvidia", [("FailedScaleUp", "vCPU quota exceeded")], "lack of cloud quota", "more quota"),
        ("nvidia", [], "nvidia.com/gpu.product=NVIDIA-L4; spot nodes need spot=True", ""),
    ],
)
def test_reason_for_waiting(labels, events, reason, remedy):
    pod = unplaced("0/3 nodes are available: 3 didn't match Pod's node affinity/selector.")
    pod.raw["spec"] = template(connection(node_labels=labels), accelerator="gpu-l4")["spec"]
    events = [{"involvedObject": {"name": "pod"}, "reason": r, "message": m} for r, m in events]
    record = new_record(accelerator="gpu-l4")
    status = diagnose(record, JOB, [pod], events, 0, NODE_LABELS[labels])
    assert reason in status.reason
    assert remedy in capacity_failure(record, status).message
    assert not any(word in status.reason for word in ("Google", "flex_start"))


def test_a_memory_size_that_no_node_has_is_named():
    pod = unplaced("0/3 nodes are available: 3 Insufficient memory.")
    record = new_record(memory_sizes=["256Mi", "900Gi"], memory_step=1)
    status = diagnose(record, JOB, [pod], [], 0, NODE_LABELS["nvidia"])
    message = capacity_failure(record, status).message
    assert "with 900Gi of memory" in message
    assert "lower memory=" in message


def test_a_job_that_waits_for_a_quota_is_not_told_to_add_nodes():
    message = "exceeded quota: team, requested: cpu=1, used: cpu=2, limited: cpu=2"
    subject = {"name": JOB["metadata"]["name"]}
    events = [{"involvedObject": subject, "reason": "FailedCreate", "message": message}]
    status = diagnose(new_record(), JOB, [], events, 0, NODE_LABELS["gke"])
    advice = capacity_failure(new_record(), status).message
    assert advice.endswith("its cpu); raise the quota, or raise capacity_timeout.")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"node_labels": "carpenter"}, "give 'karpenter'"),
        ({"node_labels": "map"}, "or a map like"),
        ({"node_labels": {"gpu-l5": {}}}, "'gpu-l5' is not known"),
        ({"node_labels": {"gpu-l4": "a=b"}}, "no selector for 'gpu-l4'"),
        ({"node_labels": {"gpu-l4": {"memory": 24}}}, "'memory': 24 in node_labels"),
        ({"node_labels": {"v6e-8": {"a": "b"}}}, "TPUs need GKE's labels"),
        ({**GKE, "node_labels": "nvidia"}, "target 'gke' and other node_labels"),
        ({"pod_override": {"securityContext": {}}}, "pod_override that is no pod"),
        ({"pod_override": "{not json"}, "pod_override that is no pod"),
    ],
)
def test_bad_field_is_named(fields, expected):
    with pytest.raises(ConfigurationError, match=expected):
        connection(**fields)


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                [
                    *("gpu-l4", "spec", "metadata", "containers", "name", "volumes", "affinity"),
                    *("volumeMounts", "nodeSelector", "securityContext", "labels", "env"),
                ]
            ),
            inner,
        )
    ),
    max_leaves=6,
)


@given(st.sampled_from(["node_labels", "pod_override"]), st.sampled_from(["spec", "gpu-l4"]), JSON)
def test_any_field_gives_a_pod_or_a_clear_error(name, key, value):
    try:
        pod = template(connection(**{name: {key: value}}), accelerator="gpu-l4")
    except ConfigurationError as error:
        assert name in str(error)  # noqa: PT017
    else:
        assert pod["spec"]["containers"][0]["command"][0] == "python3"


def test_fields_may_be_json_text():
    pod = {"spec": {"priorityClassName": "low"}}
    as_text = connection(node_labels=json.dumps(MAP), pod_override=json.dumps(pod))
    assert as_text == connection(node_labels=MAP, pod_override=pod)


def test_tasks_override_goes_over_the_connections_and_none_removes():
    team = {"key": "team", "effect": "NoSchedule"}, {"key": "team", "effect": "NoExecute"}
    keys, own = {"secretRef": {"name": "keys"}}, {"configMapRef": {"name": "own"}}
    shared = {"priorityClassName": "low", "runtimeClassName": "nvidia", "tolerations": list(team)}
    shared |= {"nodeSelector": {"zone": "a", "pool": "b"}, "containers": [{"envFrom": [keys]}]}
    conn = connection(node_labels="karpenter", pod_override={"spec": shared})
    spec = {"priorityClassName": "high", "runtimeClassName": None, "nodeSelector": {"zone": None}}
    spec |= {"containers": [{"envFrom": [own]}], "securityContext": {"fsGroup": None}}
    metadata = {"annotations": {"karpenter.sh/do-not-disrupt": None}}
    pod = template(conn, pod_override={"metadata": metadata, "spec": spec})
    merged = pod["spec"]
    assert (merged["priorityClassName"], "runtimeClassName" in merged) == ("high", False)
    assert (merged["nodeSelector"], merged["securityContext"]) == ({"pool": "b"}, {})
    assert tuple(merged["tolerations"][-2:]) == team
    assert merged["containers"][0]["envFrom"] == [keys, own]
    assert list(pod["metadata"]["annotations"]) == ["kinetic/task_id"]
    assert template(conn)["spec"]["nodeSelector"] == {"zone": "a", "pool": "b"}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"volumes": None}, "removes the volume kinetic-launch"),
        ({"containers": None}, "removes the container"),
        ({"containers": [{"env": None}]}, "removes the variable KINETIC_ATTEMPT"),
        ({"restartPolicy": None}, "removes restartPolicy"),
    ],
)
def test_override_cannot_remove_what_the_job_needs(spec, expected):
    with pytest.raises(ConfigurationError, match=f"The connection's pod_override {expected}"):
        template(connection(pod_override={"spec": spec}))
