import json
import os
import shutil
import socket
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest

from dev.stack import Stack
from tests.examples import DAGS, PARSE_ONCE
from tests.sizes import tiny_local_model_env

HERE = Path(__file__).parent


class Statsd:
    def __init__(self, listening):
        self.socket, self.lines = listening, []

    def received(self):
        with suppress(BlockingIOError):
            while True:
                self.lines.append(self.socket.recv(4096).decode())
        return self.lines


@pytest.fixture(scope="package")
def statsd():
    with socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as listening:
        listening.bind(("127.0.0.1", 0))
        yield Statsd(listening)


def postpone_weekly_run(dag_file):
    """Airflow starts a run of a DAG that is unpaused soon after its time, as on a Monday."""
    far_day = (datetime.now(UTC).isoweekday() + 3) % 7
    source = dag_file.read_text()
    assert '"0 3 * * 1"' in source
    dag_file.write_text(source.replace('"0 3 * * 1"', f'"0 3 * * {far_day}"'))


@pytest.fixture(scope="package")
def airflow(tmp_path_factory, statsd):
    """A scheduler, triggerer, DAG processor and API server, with no `kinetic_default`."""
    folder = tmp_path_factory.mktemp("airflow")
    shutil.copytree(DAGS, folder / "dags")
    postpone_weekly_run(folder / "dags" / "retrain" / "retrain.py")
    shutil.copytree(HERE / "dags", folder / "dags" / "tests")
    for name in ("config", "plugins"):
        shutil.copytree(HERE / name, folder / "home" / name)
    shutil.copy(HERE.parent / "preload.py", folder / "home" / "plugins")
    env = {
        "AIRFLOW_CONN_REHEARSAL": json.dumps(
            {"conn_type": "kinetic", "extra": {"target": "local"}}
        ),
        "CAPTURED_TOKEN": "captured-0123",
        "PYTHONPATH": str(folder / "home" / "config"),
        "AIRFLOW__CORE__AUTH_MANAGER": "rights.ByDag",
        "AIRFLOW__SECRETS__BACKEND": "vault.Vault",
        "AIRFLOW__METRICS__STATSD_ON": "true",
        "AIRFLOW__METRICS__STATSD_HOST": "127.0.0.1",
        "AIRFLOW__METRICS__STATSD_PORT": str(statsd.socket.getsockname()[1]),
        "AIRFLOW__METRICS__METRICS_ALLOW_LIST": "^kinetic[.]",
    }
    if url := os.environ.get("KINETIC_TEST_DATABASE"):
        env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = url
    options = {"env": env | PARSE_ONCE, "prefix": "/team/airflow", "viewers": ["guest", "clerk"]}
    with Stack(folder / "home", folder / "dags", **options) as stack:
        yield stack


@pytest.fixture
def tiny_models(airflow, tmp_path_factory):
    """Give that Airflow a `kinetic_default` that is local, and quick for tiny models."""
    extra = json.dumps({"target": "local", "env": tiny_local_model_env(tmp_path_factory)})
    fields = {"connection_id": "kinetic_default", "conn_type": "kinetic", "extra": extra}
    airflow.request("POST", "/connections", fields)
    yield
    airflow.request("DELETE", "/connections/kinetic_default")
