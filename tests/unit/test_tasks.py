"""What happens while a DAG file is parsed, and what Airflow learns of the provider."""

import dataclasses
import inspect
import json
import os
import statistics
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from airflow.sdk import DAG, task

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.airflow_support import switches
from airflow_provider_kinetic.core.config.options import JobOptions
from airflow_provider_kinetic.exceptions import ConfigurationError
from airflow_provider_kinetic.hooks import KineticHook
from airflow_provider_kinetic.operators import KineticOperator


def train(rate=0.1):
    return rate


DECLARATIONS = {
    "decorator": lambda options: task.kinetic(**options)(train)(),
    "override": lambda options: task.kinetic(train).override(**options).expand(rate=[1]),
    "override of partial": lambda options: task.kinetic(train).partial().override(**options),
    "operator": lambda options: KineticOperator(task_id="t", python_callable=train, **options),
    "partial": lambda options: KineticOperator.partial(
        task_id="t", python_callable=train, **options
    ),
}


@pytest.mark.parametrize("declare", DECLARATIONS.values(), ids=DECLARATIONS)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"accelerator": "tpu-v6e-9"}, "did you mean 'tpu-v6e-8'"),
        ({"accelerator": None}, "a name such as"),
        ({"hosts": 0}, "hosts cannot be 0; give a whole number"),
        ({"backend": "ray"}, "'gke' or 'pathways'"),
        ({"spot": "yes"}, "True or False"),
        ({"accelerator": "l4:spot", "reservation": "r"}, "keep one of them"),
        ({"memory": "16GB"}, "'16Gi'"),
        ({"memory": "512m"}, "'512Mi'"),
        ({"cpu": -1}, "a number of cores"),
        ({"requirements": [1]}, "a list of requirements"),
        ({"capture_env_vars": "HF_TOKEN"}, "a list of names"),
        ({"env_vars": {"A B": "c"}}, "letters, digits and underscores"),
        ({"env_vars": {"A": None}}, "a string or a SecretRef"),
        ({"capacity_timeout": timedelta()}, "a positive number of seconds"),
        ({"namespace": "My_Team"}, "lower-case"),
        ({"deferrable": "false"}, "True, False or None"),
    ],
)
def test_wrong_option_fails_the_parse(declare, options, expected):
    with DAG("d"), pytest.raises(ConfigurationError, match=expected):
        declare(options)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("acelerator", "accelerator"),
        ("Memory", "memory"),
        ("host", "hosts"),
        ("python_version", "python"),
        ("env", "env_vars"),
        ("verbose", None),
        ("skip_on_exit_code", None),
        ("gpu", None),
    ],
)
def test_unknown_option_gets_a_suggestion_only_when_one_is_close(name, meant):
    expected = f"did you mean '{meant}'" if meant else "a job's are accelerator, hosts"
    for declare in (task.kinetic, kinetic.run):
        with pytest.raises(ConfigurationError, match=f"no option '{name}'; {expected}"):
            declare(**{name: "x"})(train)


@pytest.mark.parametrize("name", ["volumes", "env_vars"])
def test_pod_operator_default_args_are_refused_by_name(name):
    with DAG("d", default_args={name: [object()]}):
        with pytest.raises(ConfigurationError, match=f"default_args, set {name}="):
            task.kinetic(train)()
        task.kinetic(**{name: {}})(train)()


def test_upstream_results_set_dependencies_wherever_they_are_used():
    with DAG("d") as dag:
        data, env, accelerator = (task(task_id=name)(train)() for name in "abc")
        options = {"env_vars": {"X": env}, "accelerator": accelerator}
        task.kinetic(**options)(train)({"nested": [kinetic.Data(data)]})
    assert dag.get_task("train").upstream_task_ids == {"a", "b", "c"}


def test_operator_takes_and_documents_every_option_as_it_is_defined():
    parameters = inspect.signature(KineticOperator.__init__).parameters
    for option in dataclasses.fields(JobOptions):
        parameter = parameters[option.name]
        assert (parameter.annotation, parameter.default) == (option.type, option.default)
        assert f":param {option.name}:" in KineticOperator.__doc__


TYPED_PROGRAM = """
from typing import assert_type
from airflow.sdk.bases.decorator import Task
import airflow_provider_kinetic as kinetic

def train(epochs: int, /) -> str: return ""

assert_type(kinetic.kinetic_task(train), Task[[int], str])
assert_type(kinetic.kinetic_task(accelerator="gpu-l4", retries=3)(train), Task[[int], str])
kinetic.run(accelerator="gpu-l4", kinetic_conn_id="mine")(train).run_async(3)
kinetic.kinetic_task(hosts="two")  # type: ignore[call-overload]
kinetic.run(train).run_async(3)
kinetic.run(hosts="two")  # type: ignore[call-overload]
kinetic.run(host=2)  # type: ignore[call-overload]
kinetic.run()(train)("three")  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_type_checker_knows_the_options_of_the_decorator_and_of_run(tmp_path):
    (program := tmp_path / "program.py").write_text(TYPED_PROGRAM)
    # Under the project's strict settings, an ignored error that does not occur is an error.
    command = [sys.executable, "-m", "mypy", program]
    checked = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize(
    ("extra", "works", "expected"),
    [
        ({"target": " Local ", "store": "", "env": None}, True, "Store: OK"),
        ({}, False, "has no target; set its field target to 'local' or"),
        ({"target": "k8s"}, False, "has the target 'k8s'"),
        ({"target": "local", "stor": "/x"}, False, "rename it to 'store'"),
        ({"target": "local", "timeout": "1"}, False, "rename it to one of target, "),
        ({"target": "local", "store": "relative"}, False, "absolute path"),
        ({"target": "local", "store": "/dev/null/x"}, False, "Cannot write"),
        ({"target": "kubernetes"}, False, "a cluster needs gs://"),
        ({"target": "gke", "zone": "a"}, False, "no project or cluster"),
        ({"target": "local", "namespace": "../x"}, False, "namespace cannot be"),
        ({"target": "local", "env": "A=b"}, False, "write it as"),
        ({"target": "local", "env": {"MY-VAR": "1"}}, False, "'MY-VAR' in its env; name it with"),
        ({"target": "local", "env": {"A": None}}, False, "no text, number or flag for 'A'"),
    ],
)
def test_connection(monkeypatch, extra, works, expected):
    monkeypatch.setenv("AIRFLOW_CONN_MINE", json.dumps({"conn_type": "kinetic", "extra": extra}))
    monkeypatch.setenv("_AIRFLOW_PROCESS_CONTEXT", "server")  # So that it is undone.
    worked, message = KineticHook("mine").test_connection()
    assert expected in message
    assert worked == works


@pytest.mark.slow
def test_script_tests_the_connection_in_airflows_database(tmp_path):
    store_one = """if True:
        from airflow.models.connection import Connection
        from airflow.utils.session import create_session
        with create_session() as session:
            session.connection().exec_driver_sql("PRAGMA foreign_keys=OFF")
            Connection.__table__.create(session.connection())
            extra = '{"target": "local", "env": {"MY-VAR": "1"}}'
            session.add(Connection("kinetic_default", "kinetic", extra=extra))
    """
    test_it = """if True:
        from airflow_provider_kinetic.hooks import KineticHook
        print(*KineticHook().test_connection())
    """

    def run(script):
        env = {k: v for k, v in os.environ.items() if k != "_AIRFLOW_PROCESS_CONTEXT"}
        env["AIRFLOW_HOME"] = str(tmp_path)
        return subprocess.check_output([sys.executable, "-c", script], env=env, text=True)

    run(store_one)
    assert "False The connection 'kinetic_default' has the variable 'MY-VAR'" in run(test_it)


@pytest.mark.parametrize(
    ("executor", "works", "expected"),
    [("LocalExecutor", True, "so CPU jobs run locally"), ("CeleryExecutor", False, "or create it")],
)
def test_missing_default_connection_is_not_just_ok(monkeypatch, executor, works, expected):
    monkeypatch.setenv("_AIRFLOW_PROCESS_CONTEXT", "server")
    monkeypatch.setenv("AIRFLOW__CORE__EXECUTOR", executor)
    worked, message = KineticHook().test_connection()
    assert (worked, expected in message) == (works, True)


def test_airflow_knows_the_switches_and_the_plugin(monkeypatch):
    from airflow.configuration import conf
    from airflow.providers_manager import ProvidersManager

    providers = ProvidersManager()
    providers.initialize_providers_configuration()
    assert "kinetic" in [plugin.name for plugin in providers.plugins]
    for name in ("deferrable", "downloads", "sweeper"):
        assert conf.getboolean("kinetic", name)
        assert switches.is_on(name)
        monkeypatch.setenv(f"AIRFLOW__KINETIC__{name.upper()}", "false")
        assert not switches.is_on(name)


PARSE = """
import json, sys, time
from airflow.sdk import DAG, task
with DAG("d"):
    task(task_id="plain")(lambda: None)()
    sys.pycache_prefix, sys.dont_write_bytecode = sys.argv[1], False
    before, start = set(sys.modules), time.process_time()
    import airflow_provider_kinetic as kinetic
    @task.kinetic(accelerator="tpu-v6e-8", env_vars={"A": kinetic.SecretRef.variable("a")})
    def train(corpus, params, **kwargs): ...
    train(kinetic.Data("./corpus"))
    for_task = time.process_time() - start
    from airflow_provider_kinetic.operators import KineticCommandOperator
    KineticCommandOperator(task_id="c", command=["python", "a.py", kinetic.Data("./corpus")])
print("CPU seconds for the task alone:", for_task, file=sys.stderr)
print(json.dumps([time.process_time() - start, sorted(set(sys.modules) - before)]))
"""


@pytest.mark.slow
def test_declaring_a_task_is_quick_and_imports_nothing_heavy(tmp_path):
    # The first run leaves bytecode for the others, as an installed package has it.
    outputs = [subprocess.check_output([sys.executable, "-c", PARSE, tmp_path]) for _ in range(3)]
    runs = [json.loads(output.splitlines()[-1]) for output in outputs]
    print("CPU seconds with the command:", [seconds for seconds, _ in runs])
    assert statistics.median(seconds for seconds, _ in runs) < 0.1
    packages = {module.partition(".")[0] for module in runs[0][1]}
    assert packages - sys.stdlib_module_names <= {"airflow", "airflow_provider_kinetic"}
    assert not [module for module in runs[0][1] if module.startswith("airflow.providers")]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["output", "archive", "log"])
def test_site_that_turns_downloads_off_serves_no_file_to_anyone(monkeypatch, route):
    from airflow.api_fastapi.core_api.security import get_user
    from fastapi.testclient import TestClient

    from airflow_provider_kinetic.ui import routes

    monkeypatch.setenv("AIRFLOW__KINETIC__DOWNLOADS", "false")
    checks = [get_user, *(each.dependency for each in routes._dag.dependencies)]
    monkeypatch.setattr(routes.app, "dependency_overrides", dict.fromkeys(checks, lambda: None))
    response = TestClient(routes.app).get(f"/dags/d/{route}?run_id=r&task_id=t&name=model")
    assert (response.status_code, "[kinetic] downloads" in response.text) == (403, True)
