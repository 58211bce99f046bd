import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from airflow_provider_kinetic.runtime.stores import Stores
from airflow_provider_kinetic.runtime.stores.gcs.client import GcsClient
from dev.stack import Stack, free_port, wait_for
from tests.cluster import cluster, images
from tests.cluster.google import PLACE, Google
from tests.cluster.proxy import Proxy
from tests.examples import DAGS, PARSE_ONCE
from tests.jobs import Jobs, build_wheel
from tests.sizes import TINY_MODEL_ENV
from tests.testbed.cloud_build import REPOSITORY, CloudBuild
from tests.testbed.minio import Minio

# Two parts of the suite run at once, each with servers of its own.
MINIO = f"minio-{os.getpid()}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests under Airflow need the cores that the other suites use at first, and some need all."""
    cluster.is_shared = "not whole_cluster" in config.option.markexpr
    for item in items:
        if "stack" in item.fixturenames:
            item.add_marker("under_airflow")
    items.sort(key=lambda item: ("stack" in item.fixturenames, "cpu_bound" in item.keywords))


@pytest.fixture(scope="session", autouse=True)
def _cluster():
    if "KINETIC_TEST_KUBECONFIG" not in os.environ:
        pytest.skip("There is no cluster; run `make cluster`.")


@pytest.fixture(scope="session", autouse=True)
def _device_plugin(_cluster):
    if not (home := os.environ.get("KINETIC_TESTBED")) or cluster.is_shared:
        yield
        return
    script = cluster.ROOT / "tests" / "testbed" / "device_plugin.py"
    cluster.testbed("serve", "devices", sys.executable, script, Path(home, "run"))
    yield
    cluster.testbed("stop", "devices")


@contextmanager
def serving(name, command):
    """Run a server where both the pods and this machine reach it, and yield its URL."""
    host, port = os.environ["KINETIC_TEST_HOST"], free_port()
    name = f"{name}-{port}"
    command = [sys.executable, *(str(part).format(host=host, port=port) for part in command)]

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex((host, port)) == 0

    if "KINETIC_TESTBED" in os.environ:
        cluster.testbed("serve", name, *command)
        process = None
    else:
        process = subprocess.Popen(command)
    try:
        wait_for(name, is_listening)
        yield f"http://{host}:{port}"
    finally:
        if process:
            process.kill()
            process.wait()
        else:
            cluster.testbed("stop", name)


@pytest.fixture(scope="session")
def storage(tmp_path_factory):
    outage = tmp_path_factory.mktemp("storage") / "outage"
    script = cluster.ROOT / "tests" / "testbed" / "storage.py"
    with serving("storage", [script, "{host}", "{port}", outage]) as url:
        bucket = Stores(gs=GcsClient(emulator=url)).open("gs://jobs")
        yield SimpleNamespace(url=url, outage=outage, bucket=bucket)


class TestbedMinio(Minio):
    __test__ = False

    def _spawn(self, command):
        cluster.testbed("serve", MINIO, *command)

    def _signal(self, number):
        os.killpg(int(Path(cluster.testbed_home(), "run/pid", MINIO).read_text()), number)

    def stop(self):
        cluster.testbed("stop", MINIO)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    kind = TestbedMinio if "KINETIC_TESTBED" in os.environ else Minio
    with kind(tmp_path_factory.mktemp("minio"), os.environ["KINETIC_TEST_HOST"]) as running:
        yield running


@pytest.fixture(scope="session")
def index(tmp_path_factory):
    folder = Path(os.environ.get("KINETIC_TESTBED") or tmp_path_factory.mktemp("index"), "wheels")
    images.download_wheels(folder)
    build_wheel(folder / "private", "widget", "1.0", "def main(): print(VERSION)")
    build_wheel(folder / "private" / "direct", "gadget", "1.0")
    # An empty stand-in for JAX's CUDA libraries, as no GPU here is real.
    build_wheel(folder, "jax_cuda12_plugin", "0.10.2", metadata="Provides-Extra: with-cuda\n")
    script = cluster.ROOT / "tests" / "testbed" / "index.py"
    with serving("index", [script, "{host}", "{port}", folder]) as url:
        yield url


@pytest.fixture(scope="session")
def image():
    return images.job_image()


@pytest.fixture(scope="session")
def fields(storage, index, image):
    """A `kinetic` connection's fields, with which a job can reach nothing outside the cluster."""
    env = {
        "STORAGE_EMULATOR_HOST": storage.url,
        "NO_GCE_CHECK": "true",
        "JAX_PLATFORMS": "cpu",
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": index,
        "PIP_TRUSTED_HOST": os.environ["KINETIC_TEST_HOST"],
    }
    return {"target": "kubernetes", "store": "gs://jobs", "base_image": image, "env": env}


@pytest.fixture(scope="session")
def s3_fields(fields, minio):
    """The fields that change for a store on MinIO."""
    env = {name: value for name, value in fields["env"].items() if "STORAGE" not in name}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", **minio.keys}
    return {"store": "s3://jobs", "aws_conn_id": "minio", "env": env}


@pytest.fixture(scope="session")
def new_namespace(tmp_path_factory):
    made = []

    def make():
        made.append(cluster.Namespace(tmp_path_factory.getbasetemp() / "kubectl"))
        return made[-1]

    yield make
    for namespace in made:
        namespace.delete()


@pytest.fixture(scope="session")
def namespace(new_namespace):
    return new_namespace()


@pytest.fixture(scope="session")
def proxy(namespace):
    with Proxy(namespace) as running:
        yield running


@pytest.fixture(scope="session")
def google(namespace):
    with Google(namespace) as running:
        yield running


@pytest.fixture(scope="session")
def cloud_build(storage):
    with CloudBuild(GcsClient(emulator=storage.url), images.run_cloud_build) as running:
        yield running


@pytest.fixture(scope="session")
def connections(namespace, proxy, google, cloud_build):
    return {
        **cloud_build.environment(),
        "AIRFLOW_CONN_DIRECT": namespace.connection(),
        "AIRFLOW_CONN_THROUGH_PROXY": namespace.connection(proxy.url),
        **google.environment(),
    }


@pytest.fixture
def jobs(tmp_path, monkeypatch, namespace, fields, connections):
    for name, value in connections.items():
        monkeypatch.setenv(name, value)
    with Jobs(tmp_path, **fields, namespace=namespace.name, kubernetes_conn_id="direct") as running:
        yield running
    namespace.await_empty()


@pytest.fixture
def gke_jobs(jobs):
    jobs.connection |= {**PLACE, "target": "gke", "kubernetes_conn_id": None}
    return jobs


@pytest.fixture(scope="session")
def stack(tmp_path_factory, namespace, fields, connections):
    """A real Airflow whose only way into the cluster is the documented role."""
    folder = tmp_path_factory.mktemp("airflow")
    shutil.copytree(DAGS, folder / "dags")
    shutil.copytree(Path(__file__).parent / "dags", folder / "dags" / "tests")
    (folder / "home" / "plugins").mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "preload.py", folder / "home" / "plugins")
    fields = {**fields, "env": fields["env"] | TINY_MODEL_ENV}
    gke = {**fields, **PLACE, "target": "gke", "store": None, "namespace": namespace.name}
    with Stack(folder / "home", folder / "dags", env=connections | PARSE_ONCE) as running:
        for conn_id, extra in {
            "kinetic_default": {**fields, "kubernetes_conn_id": "direct"},
            "proxied": {**fields, "kubernetes_conn_id": "through_proxy"},
            "gke": gke,
            "building": {**gke, "base_image": images.BASE, "image_repository": REPOSITORY},
        }.items():
            body = {"connection_id": conn_id, "conn_type": "kinetic", "extra": json.dumps(extra)}
            running.request("POST", "/connections", body)
        yield running


@pytest.fixture(scope="session")
def on_minio(stack, fields, s3_fields, minio):
    """Give that Airflow the connection `on_minio`. Many jobs would swamp the emulator."""
    extra = {**fields, **s3_fields, "kubernetes_conn_id": "direct"}
    for conn_id, connection in {
        "minio": minio.connection(),
        "on_minio": {"conn_type": "kinetic", "extra": extra},
    }.items():
        body = connection | {"connection_id": conn_id, "extra": json.dumps(connection["extra"])}
        stack.request("POST", "/connections", body)


@pytest.fixture
def airflow(stack, namespace):
    yield stack
    if "triggerer" not in stack.processes:
        stack.start("triggerer")
    try:
        namespace.await_empty()
    finally:
        namespace.kubectl("delete", "jobs", "--all")
