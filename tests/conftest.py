import json
import os
import shlex
import tempfile

import pytest
from hypothesis import settings

_NOT_INHERITED = (
    "AIRFLOW",
    "AWS_",
    "CLOUDSDK_",
    "GOOGLE_",
    "KUBERNETES_SERVICE_",
    "STORAGE_EMULATOR_HOST",
)

# Before anything imports Airflow or a cloud's library.
for name in [name for name in os.environ if name.startswith(_NOT_INHERITED)]:
    del os.environ[name]
for name in ("PROJECT", "ZONE", "CLUSTER", "NAMESPACE"):
    os.environ.pop(f"KINETIC_{name}", None)
_airflow_home = tempfile.TemporaryDirectory(prefix="kinetic-tests-")
os.environ.update(
    AIRFLOW_HOME=_airflow_home.name,
    AIRFLOW__CORE__LOAD_EXAMPLES="false",
    KUBECONFIG=os.devnull,
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    JAX_PLATFORMS="cpu",
)

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.contracts", "tests.examples", "tests.jobs")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as failed")


@pytest.hookimpl(tryfirst=True)  # Before -k and -m look for the marker.
def pytest_collection_modifyitems(config, items):
    from tests.sizes import IS_FULL_SIZE

    for item in items:
        if "first_case_only" in item.keywords and any(item.callspec.indices.values()):
            item.add_marker("full_size")
    if not IS_FULL_SIZE:
        config.hook.pytest_deselected(
            items=[each for each in items if "full_size" in each.keywords]
        )
        items[:] = [each for each in items if "full_size" not in each.keywords]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    is_expected = item.get_closest_marker("may_skip")
    if report.skipped and not is_expected and item.config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"Skipped under --no-skips: {report.longrepr}"
    return report


@pytest.fixture
def jobs(tmp_path):
    from tests.jobs import Jobs

    with Jobs(tmp_path) as running:
        yield running


@pytest.fixture(scope="session")
def tiny_gemma(tmp_path_factory):
    """A real Gemma 4 preset, built by a job in the environment of the LoRA example."""
    from airflow_provider_kinetic import Data
    from tests.examples import BUILD_PRESET, DAGS
    from tests.jobs import Jobs
    from tests.sizes import TINY_MODEL_ENV

    inputs = Data(DAGS.parent / "tests" / "tiny_gemma.py"), Data(DAGS / "lora" / "corpus")
    options = {"requirements": DAGS / "lora/requirements.txt", "env_vars": TINY_MODEL_ENV}
    with Jobs(tmp_path_factory.mktemp("gemma")) as builder:
        return builder.run(BUILD_PRESET, *inputs, **options)


@pytest.fixture
def kinetic_cli(monkeypatch, capsys):
    """Run a command in this process, and return its output or, after `fails=True`, its error."""
    from airflow_provider_kinetic.cli.definition import main

    monkeypatch.setenv("_AIRFLOW_PROCESS_CONTEXT", "server")  # So that it is undone.

    def run(line, fails=False):
        capsys.readouterr()
        if not fails:
            main(shlex.split(line))
            printed = capsys.readouterr().out
            return json.loads(printed) if "-o json" in line else printed
        with pytest.raises(SystemExit) as raised:
            main(shlex.split(line))
        assert raised.value.code
        return capsys.readouterr().out + str(raised.value.code)

    return run
