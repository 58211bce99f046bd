"""The objects that are sent to a cluster, and how its answers are read."""

import dataclasses
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_kinetic.core.backends.base import Mount, Phase
from airflow_provider_kinetic.core.backends.kubernetes import diagnosis, manifest, names, restarts
from airflow_provider_kinetic.core.backends.kubernetes.backend import PERMISSIONS
from airflow_provider_kinetic.core.backends.kubernetes.node_labels import NODE_LABELS
from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.config.identity import Identity
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.monitor.outcome import decide_outcome
from airflow_provider_kinetic.core.submit import preview
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract.protocol import Cause, Failure, Result
from tests.jobs import new_record
from tests.manifests import GKE, JOB, pod, submission, unplaced

TESTS = Path(__file__).parents[1]


def pod_spec(**options):
    return manifest.job(submission(**options))["spec"]["template"]["spec"]


def test_whole_manifest_of_a_slice():
    submitted = submission(accelerator="tpu-v6e-16", spot=True, cpu=8, memory="64Gi", disk="1Ti")
    golden = yaml.safe_load_all((TESTS / "fixtures" / "tpu-v6e-16.yaml").read_text())
    assert [manifest.job(submitted), manifest.service(submitted)] == list(golden)


def test_cluster_made_by_kinetic_needs_only_its_place():
    profile = ConnectionConfig.from_fields("test", GKE, Path())
    assert (profile.site.store, profile.service_account) == (
        "gs://my-project-kn-mine-jobs",
        "kinetic",
    )


@pytest.mark.parametrize(
    ("options", "selectors", "taints"),
    [
        ({}, {}, []),
        (
            {"accelerator": "l4:spot"},
            {"gke-accelerator": "nvidia-l4", "gke-spot": "true"},
            ["gpu", "gke-spot"],
        ),
        ({"reservation": "r"}, {"reservation-name": "r"}, []),
        (
            {"reservation": "projects/p/reservations/r/reservationBlocks/b"},
            {"reservation-project": "p", "reservation-name": "r", "reservation-blocks": "b"},
            [],
        ),
        ({"flex_start": True}, {"gke-flex-start": "true"}, ["gke-queued"]),
    ],
)
def test_capacity(options, selectors, taints):
    spec = pod_spec(**options)
    assert {key.split("/")[1]: value for key, value in spec["nodeSelector"].items()} == selectors
    assert [
        t["key"].split("/")[1] for t in spec["tolerations"] if t["effect"] == "NoSchedule"
    ] == taints


def required_of_nodes(spec):
    required = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    terms = required["nodeSelectorTerms"]
    return [{each["key"].split("/")[-1] for each in term["matchExpressions"]} for term in terms]


def test_overrides_node_affinity_holds_beside_ours():
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in ("a", "b")]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    override = {"spec": {"affinity": {"nodeAffinity": required}}}
    ours = {"gke-spot", "gke-flex-start", "reservation-name", "run"}
    for _ in range(2):  # The override itself must stay as it was given.
        spec = pod_spec(accelerator="gpu-l4", pod_override=override)
        assert required_of_nodes(spec) == [{"a", *ours}, {"b", *ours}]
    assert len(terms[0]["matchExpressions"]) == 1


def test_override_that_only_avoids_a_pool_still_stays_off_spot_nodes():
    avoiding = {"key": "cloud.google.com/gke-nodepool", "operator": "NotIn", "values": ["a"]}
    terms = {"nodeSelectorTerms": [{"matchExpressions": [avoiding]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    spec = pod_spec(accelerator="gpu-l4", pod_override={"spec": {"affinity": affinity}})
    assert {"gke-nodepool", "gke-spot"} <= required_of_nodes(spec)[0]


@pytest.mark.parametrize("options", [{}, {"accelerator": "gpu-l4", "kueue_queue": "team"}])
def test_cpu_job_and_queued_job_may_run_on_any_capacity(options):
    assert "affinity" not in pod_spec(**options)


def test_autopilot_gets_a_spot_pod_that_it_can_make_a_node_for():
    def pod_of(**options):
        job = manifest.job(submission(accelerator="gpu-l4", **options), is_autopilot=True)
        return job["spec"]["template"]

    assert "safe-to-evict" not in str(pod_of(spot=True))
    assert "affinity" not in pod_of()["spec"]
    assert "specific" in pod_of(reservation="r")["spec"]["nodeSelector"].values()


def test_override_merges_by_name():
    container = {"env": [{"name": "TOKEN", "value": "x"}], "resources": {"limits": {"cpu": "2"}}}
    override = {"spec": {"containers": [container], "tolerations": [{"operator": "Exists"}]}}
    spec = pod_spec(memory="1Gi", pod_override=override)
    (merged,) = spec["containers"]
    assert merged["resources"]["limits"] == {"memory": "1Gi", "cpu": "2"}
    assert merged["env"][3:-1] == container["env"]
    assert len(spec["tolerations"]) == 3


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ({"nodeSelector": {}}, "at its top"),
        ({"spec": {"containers": {"name": "base"}}}, "shape of a pod"),
        ({"spec": {"restartPolicy": "OnFailure"}}, "changes restartPolicy"),
        ({"spec": {"containers": [{"command": ["sh"]}]}}, "changes the command"),
        ({"metadata": {"labels": {"job-id": "x"}}}, "changes the label job-id"),
    ],
)
def test_override_that_would_break_the_job(override, expected):
    with pytest.raises(ConfigurationError, match=expected):
        pod_spec(pod_override=override)


@given(st.text(), st.integers(1, 9999))
def test_any_task_gets_valid_names_and_host_names(slot, attempt):
    name = names.job(new_record(job_id=Identity(slot=slot).job_id(), attempt=attempt))
    assert JobOptions(namespace=f"{name}-4095")  # Both are DNS labels.
    assert names.job_of(f"{name}-0-x7k2p") == name


def test_documented_role_is_what_is_checked():
    role = yaml.safe_load((TESTS.parent / "deploy" / "rbac.yaml").read_text())
    granted = {name: tuple(rule["verbs"]) for rule in role["rules"] for name in rule["resources"]}
    assert granted == PERMISSIONS | {"pods/eviction": ("create",)}


def diagnose(record, job, pods, events, now):
    return diagnosis.diagnose(record, job, pods, events, now, NODE_LABELS["gke"])


FAILED_JOB = {**JOB, "status": {"conditions": [{"type": "Failed", "status": "True"}]}}


@pytest.mark.parametrize(
    ("waiting", "event", "expected"),
    [
        (
            unplaced("0/3 nodes: 3 didn't match Pod's node affinity/selector."),
            None,
            "none available",
        ),
        (unplaced("0/3 nodes: 2 Insufficient nvidia.com/gpu."), None, "enough free nvidia.com/gpu"),
        (unplaced(""), ("TriggeredScaleUp", ""), "the cluster is scaling up"),
        (unplaced(""), ("FailedScaleUp", "GCE quota exceeded"), "lack of Google Cloud quota"),
        (
            unplaced(""),
            ("FailedScaleUp", "Node scale up failed: IP space exhausted. Pod is at risk of not"),
            "scaling up failed: IP space exhausted",
        ),
        (
            unplaced("0/3 nodes: 2 Insufficient nvidia.com/gpu."),
            (
                "NotTriggerScaleUp",
                "Pod didn't trigger scale-up: 2 node(s) had taint, 1 max node group size reached",
            ),
            "the autoscaler adds none: max node group size reached",
        ),
        (
            unplaced(""),
            ("NotTriggerScaleUp", "Pod didn't trigger scale-up: 1 Insufficient ephemeral-storage"),
            "larger --disk-size",
        ),
        (pod({"waiting": {"reason": "ContainerCreating"}}), ("Pulling", ""), "the node is pulling"),
    ],
)
def test_reason_for_waiting(waiting, event, expected):
    events = (
        [{"involvedObject": {"name": "pod"}, "reason": event[0], "message": event[1]}]
        if event
        else []
    )
    status = diagnose(new_record(), JOB, [waiting], events, now=0)
    assert status.phase is Phase.WAITING
    assert expected in status.reason


@pytest.mark.parametrize("job", [JOB, FAILED_JOB])
def test_eviction_ends_an_attempt_only_once_its_pod_has_stopped(job):
    disrupted = {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": "X"}]}
    running, stopped = {"running": {"startedAt": ""}}, {"terminated": {"exitCode": 143}}
    history = [pod(running), pod(running, **disrupted), pod(running, deleted=True, **disrupted)]
    assert {diagnose(new_record(), job, [p], [], now=0).phase for p in history} == {Phase.RUNNING}
    for last, now in ((pod(stopped, deleted=True, **disrupted), 0), (history[-1], 2e9)):
        assert diagnose(new_record(), job, [last], [], now).failure.cause is Cause.PREEMPTED


@pytest.mark.parametrize(
    ("message", "cause", "remedy"),
    [
        ("The node was low on resource: ephemeral-storage. ", Cause.LOST, "raise disk="),
        ("The node was low on resource: memory. Container base", Cause.MEMORY, "raise memory="),
        ("Pod was rejected: The node had condition: [DiskPressure]. ", Cause.PREEMPTED, "node"),
    ],
)
def test_using_up_the_node_is_no_preemption(message, cause, remedy):
    disrupted = [{"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}]
    conditions = [] if "rejected" in message else disrupted
    evicted = pod(phase="Failed", reason="Evicted", message=message, conditions=conditions)
    status = diagnose(new_record(), FAILED_JOB, [evicted], [], now=0)
    assert (status.failure.cause, status.can_restart) == (cause, cause is Cause.PREEMPTED)
    assert remedy in status.failure.message


def test_lost_node_is_blamed_though_another_host_failed_before_that_was_known():
    pods = [pod({"terminated": {"exitCode": 1}}), pod({"running": {"startedAt": ""}}, deleted=True)]
    status = diagnose(new_record(hosts=2), FAILED_JOB, pods, [], now=2e9)
    assert (status.failure.cause, status.failure.message) == (Cause.PREEMPTED, "its node was lost")
    for message, cause in (("killed by signal 6", Cause.PREEMPTED), ("ValueError", Cause.REMOTE)):
        results = [Result(failure=Failure(Cause.REMOTE, message)), None]
        assert decide_outcome(new_record(hosts=2), results, status).failure.cause is cause


def test_restart_is_free_of_what_the_queue_chose():
    job = manifest.job(submission(kueue_queue="team"))
    assert manifest.release(job)["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "team"}
    job["metadata"]["labels"] |= manifest.release(job)["metadata"]["labels"]
    job["spec"] |= {"selector": {}, "suspend": False}
    job["spec"]["template"]["spec"]["nodeSelector"]["flavor"] = "spot"
    spec = restarts.next_job(job, new_record(attempt=2), 0)["spec"]
    assert (spec["suspend"], spec["template"]["spec"]["nodeSelector"]) == (True, {})


def test_wait_for_capacity_begins_afresh_when_a_job_is_suspended():
    suspended = {
        "type": "Suspended",
        "status": "True",
        "lastTransitionTime": "2033-05-18T03:33:20Z",
    }
    job = {**JOB, "spec": {"suspend": True}, "status": {"conditions": [suspended]}}
    assert diagnose(new_record(), job, [], [], now=0).since == 2e9


def test_mounted_input_is_a_read_only_volume_of_the_fuse_driver():
    mounts = [Mount("/data", "sets", "a b/date=1"), Mount("/copy")]
    pod = manifest.job(dataclasses.replace(submission(), mounts=mounts))["spec"]["template"]
    assert pod["metadata"]["annotations"]["gke-gcsfuse/volumes"] == "true"
    options = "implicit-dirs,file-mode=644,dir-mode=755,only-dir=a b/date=1"
    attributes = {"bucketName": "sets", "mountOptions": options}
    csi = {"driver": "gcsfuse.csi.storage.gke.io", "readOnly": True, "volumeAttributes": attributes}
    assert pod["spec"]["volumes"][3:] == [
        {"name": "kinetic-data-0", "csi": csi},
        {"name": "kinetic-data-1", "emptyDir": {}},
    ]


@pytest.mark.parametrize("others", [[], [pod(phase="Succeeded", deleted=True)]])
def test_job_goes_on_when_the_pod_of_a_host_that_has_finished_is_gone(others):
    running = pod({"running": {"startedAt": ""}})
    running.raw["metadata"]["annotations"] = {"batch.kubernetes.io/job-completion-index": "1"}
    job = {**JOB, "status": {"completedIndexes": "0,2-3"}}
    assert diagnose(new_record(hosts=4), job, [running, *others], [], 2e9).phase is Phase.RUNNING


@pytest.mark.parametrize(
    ("line", "is_slim"), [("six", True), ("a @ git+https://git.example/a", False)]
)
def test_preview_shows_an_image_with_git_for_a_requirement_that_needs_it(line, is_slim):
    fields = {"target": "kubernetes", "store": "s3://jobs"}
    conn = ConnectionConfig.from_fields("test", fields, Path())
    (job,) = preview.manifests(
        JobOptions(requirements=[line]), conn, inputs=[], owner={}, seconds=None
    )
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert container["image"].endswith("-slim") == is_slim


@pytest.mark.parametrize(("workers", "has_shards"), [(3, False), (None, True)])
def test_preview_of_workers_has_no_service_and_replaces_each_alone(workers, has_shards):
    fields = {"target": "kubernetes", "store": "s3://jobs"}
    conn = ConnectionConfig.from_fields("test", fields, Path())
    options = JobOptions(workers=workers, processes=2)
    (job,) = preview.manifests(
        options, conn, inputs=[], owner={}, seconds=None, has_shards=has_shards
    )
    assert job["spec"]["parallelism"] == (workers or 1)
    assert "backoffLimitPerIndex" in job["spec"]
