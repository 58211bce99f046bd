"""Pure functions that build a job's Kubernetes manifests (Job, Secret, Service) and patches."""

from __future__ import annotations

import base64
import json
import math
from typing import Any

from airflow_provider_kinetic.core.archive import bootstrap_zip, compiled_bootstrap_zip
from airflow_provider_kinetic.core.backends.base import Mount, Owner, Submission
from airflow_provider_kinetic.core.backends.kubernetes import (
    image_digests,
    names,
    node_affinity,
    node_labels,
    override,
)
from airflow_provider_kinetic.core.backends.kubernetes.node_affinity import REQUIRED
from airflow_provider_kinetic.core.backends.kubernetes.node_labels import NodeLabels, NodeRequest
from airflow_provider_kinetic.core.config.accelerators import RESOURCES, Accelerator
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.core.images.choice import PYTHON
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.runtime.contract import protocol
from airflow_provider_kinetic.runtime.contract.group import Group
from airflow_provider_kinetic.runtime.contract.protocol import JobRecord
from airflow_provider_kinetic.runtime.stores import cache_volume

Manifest = dict[str, Any]

MAX_SECRET_BYTES = 2**20
# In Base64 this stays under the 1 MiB to which a proxy before the API server may limit a request.
_MAX_BYTES_WITH_BYTECODE = 780_000
# Seconds until Kubernetes deletes a finished Job that no watcher removed, along with its Secret.
UNCOLLECTED_SECONDS = 24 * 3600
# Seconds added to the Job's deadline. The runner enforces the timeout itself, so the Job's deadline
# only catches a pod that hangs or never starts.
DEADLINE_MARGIN = 10

_LAUNCH_DIR = "/etc/kinetic"
BOOTSTRAP = f"{_LAUNCH_DIR}/bootstrap.zip"
_SCRATCH_DIR = "/var/lib/kinetic"
_CACHE_DIR = "/run/kinetic/cache"
# Makes the end of a failed container's log its termination message.
_LOG_ON_ERROR = {"terminationMessagePolicy": "FallbackToLogsOnError"}
_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# A queue name that does not exist. Without the label, Kueue would put a held Job in its default
# queue.
_NO_QUEUE = "kinetic-held"
# GKE scrapes TPU metrics from this port, if the container declares it.
_TPU_METRICS_PORT = 8431

# Seconds that a pod may stay on a not-ready or unreachable node before it is evicted.
NODE_LOSS_SECONDS = 60
# The grace period of a pod that names none.
_KUBERNETES_GRACE_SECONDS = 30
# How often shards may kill one of the workers. The watcher ends a job for any other crash.
_MOST_CRASHES = 1000
_ZONE_LABEL = "topology.kubernetes.io/zone"


def secret(submission: Submission) -> Manifest:
    """Return the Secret that holds the bootstrap zip and the launch document."""
    launch = submission.launch.to_json()
    bootstrap = compiled_bootstrap_zip(with_all_source=False)
    # The job can do without the bytecode, and another Python has no use for it.
    is_too_large = len(bootstrap) + len(launch) > _MAX_BYTES_WITH_BYTECODE
    if is_too_large or submission.launch.python != PYTHON:
        bootstrap = bootstrap_zip(with_docstrings=not is_too_large)
    files = {"bootstrap.zip": bootstrap, "launch.json": launch}
    if sum(map(len, files.values())) > MAX_SECRET_BYTES:
        raise ConfigurationError(
            "The job's variables and requirements are over the 1 MiB that a Kubernetes Secret "
            "holds; pass large values as arguments or as Data."
        )
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": _shared_metadata(submission.record),
        "immutable": True,
        "data": {name: base64.b64encode(data).decode() for name, data in files.items()},
    }


def service(submission: Submission) -> Manifest | None:
    """Return the headless Service that gives each host a DNS name, or None if none is needed."""
    if not any(each.is_group for each in (submission, *submission.alternatives)):
        return None
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": _shared_metadata(submission.record),
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": {names.JOB_ID_LABEL: submission.record.job_id},
        },
    }


def job(submission: Submission, *, is_autopilot: bool = False) -> Manifest:
    """Return the attempt's Job, suspended until the patch from ``release`` is applied."""
    record, queue = submission.record, submission.options.kueue_queue
    spec: Manifest = {
        "suspend": True,
        "completionMode": "Indexed",
        "completions": record.hosts,
        "parallelism": record.hosts,
        # Kubernetes would replace only the failed pod, but all hosts must restart together.
        "backoffLimit": 0,
        "ttlSecondsAfterFinished": UNCOLLECTED_SECONDS,
        "template": _pod_template(submission, is_autopilot),
    }
    if record.shards:
        # With a podFailurePolicy, a pod on a lost node would not be replaced until that is removed.
        del spec["backoffLimit"]
        spec["backoffLimitPerIndex"] = record.max_preemptions + _MOST_CRASHES
    if (deadline := submission.launch.deadline) is not None:
        remaining = max(0, math.ceil(deadline - record.submitted_at))
        spec["activeDeadlineSeconds"] = remaining + DEADLINE_MARGIN
    annotations = _annotations(record) | {names.HOLD_ANNOTATION: names.FOR_SECRET}
    if record.output_uri:
        annotations[names.OUTPUTS_ANNOTATION] = record.output_uri
    if record.memory_sizes:
        annotations[names.MEMORY_ANNOTATION] = json.dumps(record.memory_sizes)
    if record.choices:
        annotations[names.CHOICE_ANNOTATION] = str(record.choice)
    if submission.alternatives:
        jobs = [job(each, is_autopilot=is_autopilot) for each in submission.alternatives]
        annotations[names.CHOICES_ANNOTATION] = json.dumps(jobs, default=str)
    labels = _labels(record)
    if queue:
        labels[_QUEUE_LABEL] = _NO_QUEUE
        template = json.dumps(spec["template"], default=str)
        annotations |= {names.QUEUE_ANNOTATION: queue, names.TEMPLATE_ANNOTATION: template}
    made = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": names.job(record), "labels": labels, "annotations": annotations},
        "spec": spec,
    }
    image_digests.pin(made, image_digests.as_annotations(submission.image_digests))
    return made


def queue_of(job: Manifest) -> str | None:
    """Return the Kueue queue in the Job's label, if it has one."""
    queue: str | None = job["metadata"]["labels"].get(_QUEUE_LABEL)
    return queue


def owner_of(job: Manifest) -> Owner:
    """Return the owner in a Job's labels and annotations."""
    annotations = job["metadata"].get("annotations", {})
    keys = {name: names.OWNER_PREFIX + name for name in names.OWNER_FIELDS}
    fields = {name: annotations[key] for name, key in keys.items() if key in annotations}
    return Owner(job["metadata"]["labels"].get(names.SLOT_LABEL, ""), fields)


def held_for(job: Manifest) -> str | None:
    """Return what a held Job is waiting for, such as 'image', or None if it is not held."""
    reason: str | None = job["metadata"].get("annotations", {}).get(names.HOLD_ANNOTATION)
    return reason


def hold(reason: str) -> Manifest:
    """Return the patch that records what a held Job is waiting for."""
    return {"metadata": {"annotations": {names.HOLD_ANNOTATION: reason}}}


def held(job: Manifest, reason: str) -> Manifest:
    """Return a Job that is yet to be created, suspended until ``release`` is applied."""
    metadata = job["metadata"]
    labels, annotations = dict(metadata["labels"]), dict(metadata["annotations"])
    annotations[names.HOLD_ANNOTATION] = reason
    if queue := queue_of(job):
        labels[_QUEUE_LABEL], annotations[names.QUEUE_ANNOTATION] = _NO_QUEUE, queue
    metadata = metadata | {"labels": labels, "annotations": annotations}
    return job | {"metadata": metadata, "spec": job["spec"] | {"suspend": True}}


def release(job: Manifest) -> Manifest:
    """Return the patch that unsuspends a held Job or, with Kueue, puts it in its queue."""
    metadata = job["metadata"]
    clear_hold = {"annotations": {names.HOLD_ANNOTATION: None}}
    if queue := metadata["annotations"].get(names.QUEUE_ANNOTATION, queue_of(job)):
        return {"metadata": {**clear_hold, "labels": {_QUEUE_LABEL: queue}}}
    return {"metadata": clear_hold, "spec": {"suspend": False}}


def owned(item: Manifest, owner: Manifest) -> Manifest:
    """Return ``item`` with the Job ``owner`` as its owner, so that both are deleted together.

    For an empty ``item``, the result is a patch that sets the owner.
    """
    identity = {name: owner["metadata"][name] for name in ("name", "uid")}
    owners = [{"apiVersion": "batch/v1", "kind": "Job", **identity}]
    return {**item, "metadata": {**item.get("metadata", {}), "ownerReferences": owners}}


def _labels(record: JobRecord) -> dict[str, str]:
    return {
        **names.MANAGED_BY,
        names.JOB_ID_LABEL: record.job_id,
        names.SLOT_LABEL: record.slot,
        names.ATTEMPT_LABEL: str(record.attempt),
    }


def _annotations(record: JobRecord) -> dict[str, str]:
    # Annotations, because not every task id is a valid label value.
    return {names.OWNER_PREFIX + name: value for name, value in record.owner.items()}


def _shared_metadata(record: JobRecord) -> Manifest:
    return {"name": names.secret_name(record), "labels": _labels(record)}


def _pod_template(submission: Submission, is_autopilot: bool) -> Manifest:
    """Return the generated pod with the overrides, and with what they make necessary."""
    labels = node_labels.of_connection(submission.conn, is_autopilot=is_autopilot)
    overrides = {
        "The connection's pod_override": submission.conn.pod_override,
        "pod_override": submission.options.pod_override,
    }
    template = override.apply(_pod(submission, labels), overrides)
    spec = _with_node_affinity(template["spec"], submission, labels)
    spec = _with_notice(_with_writable_tmp(spec))
    if isinstance(spec.get("initContainers"), list):  # Lets a failed one report its log.
        spec["initContainers"] = [
            {**_LOG_ON_ERROR, **container} if isinstance(container, dict) else container
            for container in spec["initContainers"]
        ]
    return {**template, "spec": spec}


def _with_notice(spec: Manifest) -> Manifest:
    """Return the pod spec with its grace period in a variable, where the runner can read it."""
    container, *sidecars = spec["containers"]
    seconds = spec.get("terminationGracePeriodSeconds", _KUBERNETES_GRACE_SECONDS)
    env = [*container["env"], {"name": protocol.NOTICE_VARIABLE, "value": str(seconds)}]
    return {**spec, "containers": [{**container, "env": env}, *sidecars]}


def _with_writable_tmp(spec: Manifest) -> Manifest:
    """Return the pod spec with a volume at /tmp, if its root is read-only and it has none."""
    container, *sidecars = spec["containers"]
    context, mounts = container.get("securityContext"), container["volumeMounts"]
    is_read_only = isinstance(context, dict) and context.get("readOnlyRootFilesystem")
    if not is_read_only or any(mount["mountPath"] == "/tmp" for mount in mounts):
        return spec
    mounts = [*mounts, {"name": "kinetic-tmp", "mountPath": "/tmp"}]
    return {
        **spec,
        "containers": [{**container, "volumeMounts": mounts}, *sidecars],
        "volumes": [*spec["volumes"], {"name": "kinetic-tmp", "emptyDir": {}}],
    }


def _pod(submission: Submission, kind: NodeLabels) -> Manifest:
    record, request = submission.record, kind.request(submission.options)
    spec: Manifest = {
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": request.notice,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "containers": [_container(submission)],
        "nodeSelector": request.selector,
        "tolerations": _tolerations(submission.options.hardware, request),
        "volumes": [
            {"name": "kinetic-launch", "secret": {"secretName": names.secret_name(record)}},
            {"name": "kinetic-scratch", "emptyDir": {}},
            # The container runtime's default of 64 MiB is too small for data loaders and NCCL.
            {"name": "kinetic-shm", "emptyDir": {"medium": "Memory"}},
            *(_volume(index, mount) for index, mount in enumerate(submission.mounts)),
        ],
    }
    if cache := submission.conn.cache_volume:
        spec["volumes"].append({"name": names.CACHE_VOLUME, **cache.source})
    if account := submission.conn.service_account:
        spec["serviceAccountName"] = account
    if submission.is_group:
        spec["subdomain"] = names.secret_name(record)
    annotations = _annotations(record) | request.annotations
    if record.shards:  # Independent workers need not be near each other.
        annotations[names.WORKERS_ANNOTATION] = str(record.hosts)
    elif request.slice_label:
        spec["affinity"] = _slice_affinity(record.job_id, request.slice_label)
    elif submission.options.hardware.kind == "gpu" and record.hosts > 1:
        spec["affinity"] = _zone_affinity(record.job_id, is_required=kind.has_zones)
    if any(mount.bucket for mount in submission.mounts):
        annotations["gke-gcsfuse/volumes"] = "true"
    labels = _labels(record) | {names.ACCELERATOR_LABEL: submission.options.hardware.name}
    return {"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}


def _tolerations(hardware: Accelerator, request: NodeRequest) -> list[Manifest]:
    """Return only the tolerations that the job needs.

    Autopilot rejects a GPU toleration on a pod with no GPU.
    """
    taints = [] if hardware.kind == "cpu" else [RESOURCES[hardware.kind]]
    taints += request.taints
    on_loss = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": NODE_LOSS_SECONDS}
    node_loss_taints = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
    return [
        *({"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in taints),
        *({"key": key, **on_loss} for key in node_loss_taints),
    ]


def _together(job_id: str, label: str) -> Manifest:
    """Return the affinity term for nodes that have the label's value of the job's other nodes."""
    return {
        "labelSelector": {"matchLabels": {names.JOB_ID_LABEL: job_id}},
        "matchLabelKeys": [names.ATTEMPT_LABEL],
        "topologyKey": label,
    }


def _zone_affinity(job_id: str, *, is_required: bool) -> Manifest:
    """Return the affinity that keeps hosts in one zone. Traffic between two is slow and billed."""
    together = _together(job_id, _ZONE_LABEL)
    if is_required:
        return {"podAffinity": {REQUIRED: [together]}}
    # A requirement would rule out every node that has no zone.
    preferred = [{"weight": 100, "podAffinityTerm": together}]
    return {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}


def _slice_affinity(job_id: str, slice_label: str) -> Manifest:
    """Return the affinity that gives a job one whole TPU slice to itself.

    Two jobs that each held part of a slice would deadlock.
    """
    together = _together(job_id, slice_label)
    other_jobs = [
        {"key": names.JOB_ID_LABEL, "operator": "Exists"},
        {"key": names.JOB_ID_LABEL, "operator": "NotIn", "values": [job_id]},
    ]
    apart = {
        "labelSelector": {"matchExpressions": other_jobs},
        "namespaceSelector": {},
        "topologyKey": slice_label,
    }
    return {"podAffinity": {REQUIRED: [together]}, "podAntiAffinity": {REQUIRED: [apart]}}


def _with_node_affinity(spec: Manifest, submission: Submission, labels: NodeLabels) -> Manifest:
    """Return the pod spec with the node constraints that a ``nodeSelector`` cannot express.

    They are combined with any node affinity that ``pod_override`` requires.
    """
    try:
        exclusions = labels.exclusions(submission, node_affinity.selected_labels(spec))
        spec = node_affinity.with_terms(spec, labels.request(submission.options).terms)
        return node_affinity.with_terms(spec, exclusions)
    except (AttributeError, KeyError, TypeError):
        raise ConfigurationError(
            "pod_override's affinity has the wrong shape; compare it with a pod's manifest."
        ) from None


def _volume(index: int, mount: Mount) -> Manifest:
    if mount.bucket is None:
        return {"name": f"{names.DATA_VOLUME}{index}", "emptyDir": {}}
    # Without implicit-dirs, gcsfuse hides folders that exist only as prefixes of object names.
    options = ["implicit-dirs", "file-mode=644", "dir-mode=755"]
    if mount.folder:
        options.append(f"only-dir={mount.folder}")
    attributes = {"bucketName": mount.bucket, "mountOptions": ",".join(options)}
    csi = {"driver": names.FUSE_DRIVER, "readOnly": True, "volumeAttributes": attributes}
    return {"name": f"{names.DATA_VOLUME}{index}", "csi": csi}


def _container(submission: Submission) -> Manifest:
    def from_pod(name: str, path: str) -> Manifest:
        return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.{path}"}}}

    env = [
        from_pod(protocol.ATTEMPT_VARIABLE, f"labels['{names.ATTEMPT_LABEL}']"),
        from_pod(protocol.HOST_INDEX_VARIABLE, f"annotations['{names.HOST_ANNOTATION}']"),
        {"name": protocol.SCRATCH_VARIABLE, "value": _SCRATCH_DIR},
    ]
    if submission.record.shards:
        env.append(
            from_pod(protocol.REPLACED_VARIABLE, f"annotations['{names.REPLACED_ANNOTATION}']")
        )
    if submission.record.choices:
        env.append({"name": protocol.CHOICE_VARIABLE, "value": str(submission.record.choice)})
    # Host names start with the Job's name, which changes with each attempt.
    if submission.is_group:
        group = Group(names=f"$(KINETIC_JOB_NAME)-{{host}}.{names.secret_name(submission.record)}")
        env.append(from_pod("KINETIC_JOB_NAME", f"labels['{names.JOB_NAME_LABEL}']"))
        env.append({"name": protocol.GROUP_VARIABLE, "value": group.to_json().decode()})
    env += [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": secret_name, "key": key}}}
        for name, (secret_name, key) in submission.variables.from_cluster.items()
    ]
    mounts: list[Manifest] = [
        {"name": "kinetic-launch", "mountPath": _LAUNCH_DIR, "readOnly": True},
        {"name": "kinetic-scratch", "mountPath": _SCRATCH_DIR},
        {"name": "kinetic-shm", "mountPath": "/dev/shm"},
    ]
    for index, mount in enumerate(submission.mounts):
        volume = f"{names.DATA_VOLUME}{index}"
        mounts.append({"name": volume, "mountPath": mount.path, "readOnly": bool(mount.bucket)})
    if cache := submission.conn.cache_volume:
        mounts.append({"name": names.CACHE_VOLUME, "mountPath": _CACHE_DIR})
        env.append({"name": cache_volume.VARIABLE, "value": f"{cache.size} {_CACHE_DIR}"})
    is_tpu = submission.options.hardware.kind == "tpu"
    return {
        "name": names.CONTAINER,
        "image": submission.image,
        "command": ["python3", BOOTSTRAP, f"{_LAUNCH_DIR}/launch.json"],
        "env": env,
        "resources": _resources(submission.options),
        **({"ports": [{"containerPort": _TPU_METRICS_PORT}]} if is_tpu else {}),
        **_LOG_ON_ERROR,
        "volumeMounts": mounts,
    }


def _resources(options: JobOptions) -> Manifest:
    hardware = options.hardware
    limits: dict[str, object] = {"memory": next(iter(options.memory_sizes), None)}
    if hardware.kind != "cpu":
        limits[RESOURCES[hardware.kind]] = hardware.chips_per_host
    # CPU and disk get no limit, so the job can use whatever the node has spare.
    requests = {"cpu": options.cpu, "ephemeral-storage": options.disk, **limits}
    return {
        kind: {name: str(amount) for name, amount in amounts.items() if amount}
        for kind, amounts in (("requests", requests), ("limits", limits))
    }
