"""The cluster under test, as its administrator sees it."""

import base64
import functools
import json
import os
import ssl
import subprocess
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from kubernetes.client import Configuration
from kubernetes.config import load_kube_config

from dev.stack import wait_for

ROOT = Path(__file__).parents[2]
GKE = "cloud.google.com"
API_GROUPS = {"jobs": "apis/batch/v1", "roles": "apis/rbac.authorization.k8s.io/v1"}
HARDWARE = {
    "tpu-v5litepod-8": (
        "google.com/tpu",
        {f"{GKE}/gke-tpu-accelerator": "tpu-v5-lite-podslice", f"{GKE}/gke-tpu-topology": "2x4"},
    ),
    "tpu-v6e-16": (
        "google.com/tpu",
        {f"{GKE}/gke-tpu-accelerator": "tpu-v6e-slice", f"{GKE}/gke-tpu-topology": "4x4"},
    ),
    "tpu-v3-4": (
        "google.com/tpu",
        {f"{GKE}/gke-tpu-accelerator": "tpu-v3-device", f"{GKE}/gke-tpu-topology": "2x2"},
    ),
    "gpu-a100x4": ("nvidia.com/gpu", {f"{GKE}/gke-accelerator": "nvidia-tesla-a100"}),
    "gpu-b200x8": ("nvidia.com/gpu", {f"{GKE}/gke-accelerator": "nvidia-b200"}),
    "NVIDIA-L40S": ("nvidia.com/gpu", {"nvidia.com/gpu.product": "NVIDIA-L40S"}),
}


# Whether another part of the suite is running on the same nodes.
is_shared = False


def testbed_home():
    if "KINETIC_TESTBED" not in os.environ:
        pytest.skip("Only the testbed can have this fault or device.")
    return os.environ["KINETIC_TESTBED"]


def testbed(*arguments):
    testbed_home()
    subprocess.run([ROOT / "tests" / "testbed" / "testbed", *map(str, arguments)], check=True)


@functools.cache
def administrator():
    """Return a client of the API server. Tests poll it, and each kubectl takes 0.13 s of CPU."""
    settings = Configuration()
    file = os.environ["KINETIC_TEST_KUBECONFIG"]
    load_kube_config(file, client_configuration=settings, persist_config=False)
    tls = ssl.create_default_context(cafile=settings.ssl_ca_cert)
    if settings.cert_file:
        tls.load_cert_chain(settings.cert_file, settings.key_file)

    def authorize(request):
        for header in settings.auth_settings().values():
            request.headers[header["key"]] = header["value"]
        return request

    options = {"verify": tls, "auth": authorize, "timeout": 120, "trust_env": False}
    return httpx.Client(base_url=settings.host, **options)


class Namespace:
    """A new namespace, with an account that holds the documented role and nothing else."""

    def __init__(self, folder):
        self.name = f"kinetic-test-{uuid.uuid4().hex[:6]}"
        self.folder = folder
        self.kubectl("create", "namespace", self.name)
        self.kubectl("apply", "-f", ROOT / "deploy" / "rbac.yaml")
        for account in ("airflow", "kinetic"):
            self.kubectl("create", "serviceaccount", account)
        binding = ["--role", "kinetic-airflow", "--serviceaccount", f"{self.name}:airflow"]
        self.kubectl("create", "rolebinding", "kinetic-airflow", *binding)
        wait_for("the default account", lambda: len(self.get("serviceaccounts")) == 3)
        config = json.loads(self.kubectl("config", "view", "--minify", "--flatten", "-o", "json"))
        self.cluster = config["clusters"][0]["cluster"]
        self.authority = base64.b64decode(self.cluster["certificate-authority-data"]).decode()

    def kubectl(self, *arguments, body=None, check=True):
        changes_a_node = arguments[0] in ("cordon", "drain") or arguments[1:2] == ("node",)
        assert not (changes_a_node and is_shared), "Mark this test whole_cluster."
        own = ["--kubeconfig", os.environ["KINETIC_TEST_KUBECONFIG"], "--namespace", self.name]
        command = ["kubectl", *own, "--cache-dir", self.folder, *map(str, arguments)]
        given = None if body is None else json.dumps(body)
        ran = subprocess.run(command, input=given, capture_output=True, text=True, check=False)
        assert ran.returncode == 0 or not check, ran.stderr
        return ran.stdout

    def get(self, kinds, labels="", fields=""):
        return [item for kind in kinds.split(",") for item in self._list(kind, labels, fields)]

    def _list(self, kind, labels, fields=""):
        group = API_GROUPS.get(kind, "api/v1")
        scope = "" if kind == "nodes" else f"namespaces/{self.name}/"
        query = {"labelSelector": labels, "fieldSelector": fields}
        response = administrator().get(f"/{group}/{scope}{kind}", params=query)
        items = response.raise_for_status().json()["items"]
        for item in items:
            item["metadata"].pop("managedFields", None)
        return items

    def token(self, *options, account="airflow"):
        return self.kubectl("create", "token", account, "--duration", "4h", *options).strip()

    def accepts(self, token):
        return "yes" in self.kubectl("auth", "can-i", "list", "pods", "--token", token, check=False)

    def connection(self, server=None, account="airflow"):
        """Return a `kubernetes` connection, as JSON."""
        config = {
            "clusters": [
                {"name": "test", "cluster": {"server": server} if server else self.cluster}
            ],
            "users": [{"name": "test", "user": {"token": self.token(account=account)}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        extra = {"kube_config": json.dumps(config), "namespace": self.name}
        return json.dumps({"conn_type": "kubernetes", "extra": extra})

    def pod(self, job_id, phase="Running", attempt=1):
        labels = f"job-id={job_id},kinetic/attempt={attempt}"
        selectors = labels, f"status.phase={phase}"
        return wait_for(f"a {phase} pod of {job_id}", lambda: self.get("pods", *selectors), 240)[0]

    def evict(self, pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{self.name}/pods/{name}/eviction"
        self.kubectl("create", "--raw", path, "-f", "-", body=eviction)

    def stage_events(self, pod, **messages):
        """Say of a pod what an autoscaler would, by reason and in order."""
        name = pod["metadata"]["name"]
        for number, (reason, message) in enumerate(messages.items()):
            at = time.gmtime(time.time() + number)
            event = {
                "apiVersion": "v1",
                "kind": "Event",
                "metadata": {"generateName": f"{name}."},
                "involvedObject": {"kind": "Pod", "name": name, "namespace": self.name},
                "reason": reason,
                "message": message,
                "lastTimestamp": time.strftime("%Y-%m-%dT%H:%M:%SZ", at),
            }
            self.kubectl("create", "-f", "-", body=event)

    def drain(self, node):
        ours = "app.kubernetes.io/managed-by=airflow-provider-kinetic"
        try:
            self.kubectl("drain", node, "--pod-selector", ours, "--delete-emptydir-data")
        finally:
            self.kubectl("uncordon", node)

    @contextmanager
    def cordoned(self, node):
        """Keep new pods off a node, and yield a function that ends this early."""
        uncordon = functools.partial(self.kubectl, "uncordon", node)
        self.kubectl("cordon", node)
        try:
            yield uncordon
        finally:
            uncordon()

    def declare_unreachable(self, node):
        """Say of a node what its controller would after 50 seconds of silence."""
        unknown = {"type": "Ready", "status": "Unknown", "reason": "NodeStatusUnknown"}
        patch = json.dumps({"status": {"conditions": [unknown]}})
        self.kubectl("patch", "node", node, "--subresource=status", "-p", patch)

    def leftovers(self):
        return [
            f"{kind}/{item['metadata']['name']}"
            for kind in ("jobs", "pods", "services", "secrets")
            for item in self._list(kind, "job-id")
        ]

    def await_empty(self, timeout=90):
        try:
            wait_for("an empty namespace", lambda: not self.leftovers(), timeout)
        except TimeoutError:
            pytest.fail(f"Left behind: {self.leftovers()}")

    def nodes(self):
        nodes = self.get("nodes", labels="!node-role.kubernetes.io/control-plane")
        return [node["metadata"]["name"] for node in nodes]

    @contextmanager
    def accelerator(self, node, name, *, has_device=True, **more_labels):
        """Give a node the labels and taint of that accelerator. Its device is a stand-in."""
        resource, labels = HARDWARE[name]
        labels = labels | more_labels
        broken = Path(testbed_home(), "run", node, "no-device")
        wait_for(resource, lambda: self._allocatable(node, resource) == "8")
        if not has_device:
            broken.touch()
        self.kubectl("taint", "node", node, f"{resource}=present:NoSchedule")
        self.kubectl("label", "node", node, *(f"{key}={value}" for key, value in labels.items()))
        try:
            yield
        finally:
            broken.unlink(missing_ok=True)
            self.kubectl("label", "node", node, *(f"{key}-" for key in labels))
            self.kubectl("taint", "node", node, f"{resource}-")

    def _allocatable(self, node, resource):
        (found,) = self.get("nodes", fields=f"metadata.name={node}")
        return found["status"]["allocatable"].get(resource)

    def delete(self):
        self.kubectl("delete", "namespace", self.name, "--wait=false")
