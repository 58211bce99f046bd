"""A job on another Python than the worker's: locally, in an image, and by `requires-python`."""

import sys
from dataclasses import replace

import pytest

from airflow_provider_kinetic.core.config.connection import ConnectionConfig
from airflow_provider_kinetic.core.images.choice import PYTHON
from airflow_provider_kinetic.core.payload.build import build_payload
from airflow_provider_kinetic.core.submit.prepare import prepare
from airflow_provider_kinetic.exceptions import ConfigurationError, EnvironmentSetupError
from airflow_provider_kinetic.runtime import bootstrap
from tests.projects import write
from tests.pythons import OTHER, offer_other_python

PROBE = """
    import importlib.util, sys
    def main():
        found = [name for name in ("widget", "yaml") if importlib.util.find_spec(name)]
        return "%d.%d" % sys.version_info[:2], found
"""


@pytest.fixture
def main(jobs):
    jobs.write("probe.py", PROBE)
    return jobs.load("from probe import main")


@pytest.fixture
def on_cluster(jobs, main):
    """Prepare a job for a cluster, but keep its files in the local store."""

    def submit(connection=(), function=main, **options):
        fields = {"target": "kubernetes", "store": "gs://jobs", **dict(connection)}
        conn = ConnectionConfig.from_fields("test", fields, jobs.folder)
        request = jobs.request(function, output_dir="gs://jobs/out", **options)
        files = jobs.client.job(request.identity.job_id()).files
        packaged = build_payload(replace(request, conn=conn), jobs.notes.append)
        return prepare(packaged, files, 1, jobs.client.stores, jobs.notes.append)

    return submit


@pytest.mark.slow
def test_local_job_gets_its_python_and_none_of_the_workers_packages(jobs, index, main, monkeypatch):
    offer_other_python(monkeypatch)
    monkeypatch.setenv("PYTHONPATH", next(p for p in sys.path if p.endswith("site-packages")))
    assert jobs.run(main, python=OTHER) == [OTHER, []]
    text = f"project = {{dependencies = ['widget'], requires-python = '=={OTHER}.*'}}"
    jobs.write("pyproject.toml", text)
    assert jobs.run(main) == [OTHER, ["widget"]]


@pytest.mark.slow
def test_python_that_the_machine_cannot_get_is_named(jobs, index, main, monkeypatch):
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    with pytest.raises(EnvironmentSetupError, match=r"needs Python 3\.77, which uv can") as raised:
        jobs.run(main, python="3.77")
    assert not raised.value.retryable


def test_default_and_bundled_images_have_the_jobs_python(on_cluster):
    assert on_cluster(python=OTHER).image == f"python:{OTHER}-slim"
    assert on_cluster(python=OTHER, accelerator="gpu-l4").image == f"python:{OTHER}"
    bundling = {"image_repository": "registry.local/jobs"}
    usual, same, other = (on_cluster(bundling, python=each) for each in (None, PYTHON, OTHER))
    assert usual.image == same.image != other.image
    assert other.recipe.context()["Dockerfile"].startswith(f"FROM python:{OTHER}\n".encode())
    assert other.launch.python == other.recipe.contents.python == OTHER


@pytest.mark.parametrize(
    ("required", "options", "expected"),
    [
        (">=3.9", {}, PYTHON),
        (f">={PYTHON}.30", {}, PYTHON),
        (f"~={OTHER}.1", {}, OTHER),
        (f">3.11,!={PYTHON}.*,!=3.12.*,!=3.13.*", {}, "3.14"),
        (">=3.11", {"container_image": "python:3.14-slim"}, "3.14"),
        (">=3.12", {"python": "3.14"}, "3.14"),
        (">=3.13", {"python": "3.12"}, "requires Python >=3.13 and the task has python='3.12'"),
        ("<3.11", {}, "a job needs 3.11 or newer"),
        (">=3.14", {"container_image": "python:3.12"}, "needs Python 3.14 and the image .* 3.12"),
        ("", {"python": "3.77"}, "Python 3.77 is not released"),
    ],
)
def test_requires_python(jobs, on_cluster, required, options, expected):
    options = {
        "requirements": jobs.write("pyproject.toml", f"project.requires-python='{required}'"),
        **options,
    }
    if " " in expected:
        with pytest.raises(ConfigurationError, match=expected):
            on_cluster(**options)
    else:
        assert on_cluster(**options).launch.python == expected


@pytest.mark.parametrize(("required", "expected"), [(">=3.11", PYTHON), (f"!={PYTHON}.*", "3.14")])
def test_pinned_python_counts_if_the_workers_is_ruled_out(jobs, on_cluster, required, expected):
    jobs.write("pyproject.toml", f"project.requires-python = '{required}'")
    (jobs.bundle / ".python-version").write_bytes("3.14.2\r\n".encode("utf-8-sig"))
    assert on_cluster().launch.python == expected


@pytest.mark.parametrize(
    "text",
    [
        "# Was 3.12.\n3.14\n",
        "3.14\n3.13\n",
        "\n  3.14.1  \n",
        "cpython@3.14",
        ">=3.14",
        "python3.14",
    ],
)
def test_pin_as_uv_reads_it(jobs, on_cluster, text):
    jobs.write("pyproject.toml", f"project.requires-python = '!={PYTHON}.*'")
    (jobs.bundle / ".python-version").write_text(text)
    assert on_cluster().launch.python == "3.14"


def test_image_with_another_python_names_both_remedies(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(bootstrap.signal, "signal", lambda *_: None)
    (launch := tmp_path / "contents.json").write_text(f'{{"python": "{OTHER}"}}')
    assert bootstrap.main("build", str(launch)) == 1
    said = capsys.readouterr().err
    assert f"The image has Python {PYTHON} and the job needs Python {OTHER}" in said
    assert f"python='{PYTHON}'" in said


def test_project_above_on_a_cluster(jobs, on_cluster):
    text = """
        project = {name = "acme", dependencies = ["widget"]}
        tool.uv.index = [{url = "https://me:s3cr3t@127.0.0.1/simple"}]
    """
    write(jobs.folder, {"pyproject.toml": text, "src/acme/__init__.py": ""})
    frameworks_only = "def main(): import jax, numpy"
    assert on_cluster(function=frameworks_only).launch.requirements == ["jax"]

    own = jobs.load("def main(): import jax, acme")
    for connection in ({}, {"base_image": "ours"}):
        assert on_cluster(connection, own).launch.requirements == ["widget", "jax"]

    bundled = on_cluster({"image_repository": "registry.local/jobs"}, own)
    assert b"s3cr3t" not in bundled.recipe.context()["contents.json"] + bundled.launch.to_json()
    assert "s3cr3t" in bundled.recipe.secret
    write(jobs.folder, {"pyproject.toml": text.replace("s3cr3t", "changed")})
    assert on_cluster({"image_repository": "registry.local/jobs"}, own).image == bundled.image
