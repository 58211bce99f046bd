"""The package as users install it, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[2]
DAG = """
from airflow.sdk import DAG, task
import airflow_provider_kinetic as kinetic

def shout(text):
    return text.upper()

@task.kinetic
def write(text):
    (kinetic.output_dir() / "result.txt").write_text(shout(text))

with DAG("installed"):
    write("installed")
    write.override(deferrable=True)("deferred")
"""


def run(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(find_uv_bin(), "venv", "--python", sys.executable, folder)
    return folder


def wheel(folder):
    run(find_uv_bin(), "build", "--python", sys.executable, "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for name in ("airflow_provider_kinetic", "deploy"):
        shutil.copytree(ROOT / name, folder / name)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *command)
    return f"git+{folder.as_uri()}"


@pytest.mark.first_case_only
@pytest.mark.parametrize("source", [wheel, git_url])
def test_installed_package_runs_a_job(venv, tmp_path, source):
    (tmp_path / "source").mkdir()
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags" / "installed.py").write_text(DAG)
    install = [find_uv_bin(), "pip", "install", "--python", venv, "-c", ROOT / "constraints.txt"]
    run(*install, "--reinstall-package", "airflow-provider-kinetic", source(tmp_path / "source"))
    env = {**os.environ, "AIRFLOW_HOME": str(tmp_path), "PYTHONDONTWRITEBYTECODE": ""}
    for command in (["db", "migrate"], ["dags", "test", "installed"]):
        run(venv / "bin" / "airflow", *command, env=env, cwd=tmp_path)
    results = {path.read_text() for path in tmp_path.glob("kinetic/outputs/*/result.txt")}
    assert results == {"INSTALLED", "DEFERRED"}
    role = venv / "share/airflow-provider-kinetic/deploy/rbac.yaml"
    assert role.read_text() == (ROOT / "deploy/rbac.yaml").read_text()
