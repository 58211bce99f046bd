"""An Airflow on default settings that can run both this provider and its peers."""

import json
import shutil
from pathlib import Path

import pytest
from rich.console import Console
from rich.table import Table

from dev.stack import Stack
from tests.cluster.conftest import (  # noqa: F401
    fields,
    image,
    index,
    minio,
    namespace,
    new_namespace,
    proxy,
    s3_fields,
    storage,
)
from tests.examples import PARSE_ONCE

ROWS = []


@pytest.fixture
def record():
    def add(measure, peer, ours, target, is_reached):
        ROWS.append((measure, peer, ours, target, "yes" if is_reached else "NO"))
        print("\n", " | ".join(ROWS[-1]), flush=True)

    return add


def pytest_terminal_summary():
    table = Table("Measure", "Peer", "This provider", "Target", "Reached", show_lines=True)
    for row in ROWS:
        table.add_row(*row)
    Console(width=140).print(table)


# Stopped with its file: it would go on ending a thousand tasks while others are measured.
@pytest.fixture(scope="module")
def stack(tmp_path_factory, namespace, fields, proxy, image):  # noqa: F811
    namespace.kubectl("create", "serviceaccount", "peer")
    binding = ["--clusterrole", "cluster-admin", "--serviceaccount", f"{namespace.name}:peer"]
    namespace.kubectl("create", "rolebinding", "peer", *binding)
    connections = {
        "direct": json.loads(namespace.connection()),
        "through_proxy": json.loads(namespace.connection(proxy.url)),
        "peer": json.loads(namespace.connection(account="peer")),
        "peer_counted": json.loads(namespace.connection(proxy.url, account="peer")),
    }
    connections["peer"]["extra"]["xcom_sidecar_container_image"] = image
    for name, way in (("kinetic_default", "direct"), ("counted", "through_proxy")):
        connections[name] = {"conn_type": "kinetic", "extra": fields | {"kubernetes_conn_id": way}}
    env = {f"AIRFLOW_CONN_{name.upper()}": json.dumps(c) for name, c in connections.items()}
    folder = tmp_path_factory.mktemp("airflow")
    shutil.copytree(Path(__file__).with_name("dags"), folder / "dags")
    with Stack(
        folder / "home", folder / "dags", env=env | PARSE_ONCE | {"BENCH_IMAGE": image}
    ) as running:
        # Thirty workers that start at once on two cores would time out as they import.
        running.request("POST", "/pools", {"name": "few", "slots": 3})
        yield running


@pytest.fixture
def airflow(stack, namespace):  # noqa: F811
    yield stack
    namespace.kubectl("delete", "jobs,pods", "--all", "--grace-period=1")
