"""Each program gives the same result in a job as in plain Python.

A program is a file, or a folder with a `main.py` and what that needs:

- `dags/` holds DAG files. The last task's result is compared. To save time, only the function's
  process is started for them, and all others get whole jobs.
- `top_level/` holds more of those, whose top level sets something up or must not run twice.
- `saved_models/` holds DAG files whose bundle moves to another path after each task.
- `scripts/` holds scripts. The `repr` of the global `result` is compared.

The plain run has `@task` for `@task.kinetic`, and `plain_kinetic.py` for the provider.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from airflow_provider_kinetic.core.archive import compiled_bootstrap_zip
from tests.pythons import OTHER, offer_other_python

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
# What the worker imports ahead of a program that names the key, from the lightest to the heaviest.
LIBRARIES = {
    "numpy": ["numpy"],
    "hydra": ["hydra"],
    "omegaconf": ["omegaconf"],
    "joblib": ["joblib"],
    "sklearn": ["sklearn.linear_model", "sklearn.model_selection", "sklearn.pipeline"],
    "jax": ["jax"],
    "flax": ["flax.linen", "flax.training.train_state"],
    "keras": ["keras"],
    "torch": ["torch"],
}
# Programs that need only the standard library, and hold what differs most between Pythons.
ON_ANOTHER_PYTHON = [
    *("abstract_and_generic.py", "annotations_postponed.py", "caches.py", "class_factory.py"),
    *("coroutines_and_generators.py", "dataclass_config.py", "enum_kinds.py", "lambdas.py"),
    *("pool_spawn.py", "sibling_imports_airflow", "singledispatch.py", "task_factory.py"),
    *("typed_containers.py", "values_from_the_worker.py"),
]


def sources(program):
    return sorted(program.rglob("*.py")) if program.is_dir() else [program]


def libraries_of(program):
    text = "".join(file.read_text() for file in sources(program))
    return [name for name in LIBRARIES if re.search(rf"(import|from) {name}\b", text)]


def each_program(kind):
    """Parametrize a test by a folder's programs, light ones first: a small worker forks faster."""
    programs = sorted(path for path in (HERE / kind).iterdir() if path.name != "__pycache__")
    programs.sort(key=lambda path: [list(LIBRARIES).index(n) for n in libraries_of(path)][-1:])
    return pytest.mark.parametrize("program", programs, ids=lambda path: path.stem)


def copy(program, bundle):
    """Copy a program into a new folder, and return its main file there."""
    if program.is_dir():
        return shutil.copytree(program, bundle) / "main.py"
    bundle.mkdir(parents=True)
    return Path(shutil.copy(program, bundle))


def copy_without_provider(program, bundle):
    main = copy(program, bundle)
    for file in sources(bundle):
        text = file.read_text().replace("task.kinetic", "task")
        file.write_text(text.replace("airflow_provider_kinetic", "plain_kinetic"))
    return main


class Worker:
    """The tests' end of `worker.py`."""

    def __init__(self, process):
        self._process = process

    def ask(self, action, file, folder, **arguments):
        libraries = [module for name in libraries_of(file.parent) for module in LIBRARIES[name]]
        request = {"action": action, "file": file, "folder": folder, "libraries": libraries}
        print(json.dumps(request | arguments, default=str), file=self._process.stdin, flush=True)
        status = self._process.stdout.readline()
        assert status, "The worker has ended."
        if int(status):
            pytest.fail(f"{action} failed:\n{(folder / 'log').read_text()}", pytrace=False)
        return json.loads((folder / "answer.json").read_text())

    def run_dag(self, action, file, folder, *, moving=False, **options):
        """Run a DAG's tasks in turn, and return the JSON of the last one's result."""
        xcoms = {}
        while True:
            task_id, value, is_last = self.ask(action, file, folder, xcoms=xcoms, options=options)
            if is_last:
                return json.dumps(value, indent=1, sort_keys=True)
            xcoms[task_id] = value
            if moving:
                file = file.parent.rename(folder / f"bundle-version-{len(xcoms)}") / file.name


@pytest.fixture(scope="session")
def site_packages(pytestconfig):
    """A folder with this suite's requirements, which is kept between runs.

    They stay out of the development environment, where other tests need a worker without them.
    """
    requirements, constraints = HERE / "requirements.txt", ROOT / "constraints.txt"
    inputs = requirements.read_bytes() + constraints.read_bytes()
    key = hashlib.sha256(inputs).hexdigest()[:12]
    home = pytestconfig.cache.mkdir(f"programs-{sys.implementation.cache_tag}")
    folder, complete = home / "site-packages", home / key
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            shutil.rmtree(folder, ignore_errors=True)
            install = [find_uv_bin(), "pip", "install", "--quiet", "--python", sys.executable]
            # Hydra needs an older OmegaConf than the development environment has.
            pins = re.sub(r"(?m)^omegaconf==.*", "", constraints.read_text())
            options = ["--target", folder, "-r", requirements, "-c", "-"]
            subprocess.run([*install, *options], input=pins, text=True, check=True)
            complete.touch()
    return folder


@pytest.fixture(scope="session")
def worker(site_packages, tmp_path_factory):
    home = tmp_path_factory.mktemp("worker")
    (bootstrap := home / "bootstrap.zip").write_bytes(compiled_bootstrap_zip())
    env = os.environ | {
        "WORKER_BOOTSTRAP": str(bootstrap),
        "PYTHONPATH": str(site_packages),
        "PYTHONDONTWRITEBYTECODE": "",
        "KERAS_BACKEND": "jax",
        "KERAS_HOME": str(home),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        # A job gets no such variable, so a program that reads it shows where that code ran.
        "WORKER_REGION": "europe-west4",
        "APP_EPOCHS": "7",
    }
    command = [sys.executable, "-m", "tests.programs.worker"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=env, **pipes) as process:
        yield Worker(process)


def compare_dag(worker, program, folder, action="submit_next_task", **options):
    plain = copy_without_provider(program, folder / "plain" / "bundle")
    expected = worker.run_dag("call_next_task", plain, folder / "plain")
    file = copy(program, folder / "job" / "bundle")
    assert worker.run_dag(action, file, folder / "job", **options) == expected


@each_program("dags")
def test_dag(worker, program, tmp_path):
    compare_dag(worker, program, tmp_path, "load_next_task")


@each_program("top_level")
def test_dag_whose_top_level_matters(worker, program, tmp_path):
    compare_dag(worker, program, tmp_path, "load_next_task")


@pytest.mark.parametrize("name", ON_ANOTHER_PYTHON)
def test_dag_on_another_python(worker, name, tmp_path, monkeypatch):
    offer_other_python(monkeypatch)
    compare_dag(worker, HERE / "dags" / name, tmp_path, python=OTHER, requirements=[])


@each_program("scripts")
def test_script(worker, program, tmp_path):
    plain = copy_without_provider(program, tmp_path / "plain" / "project")
    expected = worker.ask("run_script", plain, tmp_path / "plain")
    file = copy(program, tmp_path / "job" / "project")
    assert worker.ask("run_script", file, tmp_path / "job") == expected
    assert list((tmp_path / "job" / "store").rglob("job-*")), "The script started no job."


@each_program("saved_models")
def test_model_loads_after_the_bundle_has_moved(worker, program, tmp_path):
    compare_dag(worker, program, tmp_path, moving=True)
