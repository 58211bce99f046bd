"""A pyproject.toml or a uv.lock as a job's requirements, and the project above a DAG or script."""

import base64
import json
import os
import subprocess
import sys
import threading
import tomllib
from functools import partial
from http.server import ThreadingHTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_kinetic.core.payload.environment import frameworks, requirements
from airflow_provider_kinetic.exceptions import ConfigurationError, EnvironmentSetupError
from airflow_provider_kinetic.runtime.contract.protocol import Packages
from airflow_provider_kinetic.runtime.install import uv_settings
from tests.jobs import build_wheel
from tests.projects import publish, uv, write
from tests.testbed.index import LOGIN, Handler

REPORT = """
    from importlib.metadata import distributions
    def report():
        return {each.name: each.version for each in distributions() if each.name != "pip"}
"""
ACME = "def main():\n from acme.model import report\n return report()"
PROJECT = """
    [project]
    name = "acme"
    version = "0.7"
    requires-python = ">=3.11"
    dependencies = [
        "widget>=1.0.0", "gadget", "core[fast]", "apache-airflow", "absent; os_name=='nt'"
    ]
    [dependency-groups]
    dev = ["linter"]
    [tool.uv]
    override-dependencies = ["bolt>=2"]
    constraint-dependencies = ["nut<2"]
    workspace.members = ["libs/*"]
    sources = {gadget = {index = "own"}, core = {workspace = true}}
    index = [{name = "own", url = "own", explicit = true}, {url = "public", default = true}]
"""
CORE = 'project = {name = "core", version = "3", optional-dependencies = {fast = ["nut"]}}'
EXPECTED = {
    "acme": "0.7",
    "core": "3",
    "widget": "1.0",
    "gadget": "1.0",
    "bolt": "2.0",
    "nut": "1.0",
}


@pytest.fixture
def project(jobs, tmp_path, monkeypatch):
    """A workspace above the DAG bundle, with a public index and one of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    jobs.connection["env"] = {"UV_OFFLINE": "1"}
    public = tmp_path / "public"
    publish(public, "widget", "1.0", metadata="Requires-Dist: bolt<2\n")
    publish(public, "apache_airflow", "3.1", metadata="Requires-Dist: linter\n")
    (public / "apache_airflow").rename(public / "apache-airflow")
    for each in (
        "gadget 9.0",
        "bolt 1.0",
        "bolt 2.0",
        "nut 1.0",
        "nut 2.0",
        "linter 1",
        "absent 1",
    ):
        publish(public, *each.split())
    publish(tmp_path / "own", "gadget", "1.0")
    files = {"src/acme/__init__.py": "import core", "src/acme/model.py": REPORT}
    files |= {"libs/core/pyproject.toml": CORE, "libs/core/core/__init__.py": ""}
    write(tmp_path, {"pyproject.toml": PROJECT, "tests/__init__.py": "", **files})
    return tmp_path


@pytest.mark.slow
def test_project_above_runs_with_its_settings_and_then_with_its_lock(jobs, project):
    assert jobs.run(ACME) == EXPECTED
    assert f"Using {project}/pyproject.toml, as the job imports acme" in jobs.notes

    uv(project, "lock")
    exported = uv(project, "export", "--no-dev", "--prune=apache-airflow").decode()
    (project / ".python-version").write_text("3.77")  # Reading a lock needs no such Python.
    publish(project / "public", "widget", "1.5")
    publish(project / "public", "bolt", "3.0")
    lock = project / "uv.lock"
    for file in (lock, project / "pyproject.toml"):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert jobs.run(ACME, requirements="../uv.lock") == EXPECTED
    assert (
        jobs.prepare(ACME).launch.requirements
        == requirements.find(lock, project).lines.requirements
    )

    jobs.write("requirements.txt", f"-e .\n{exported}")
    assert jobs.run(ACME) == EXPECTED


@pytest.mark.slow
def test_bundle_that_is_a_link_into_the_project(jobs, project, tmp_path_factory):
    link = tmp_path_factory.mktemp("airflow") / "dags"
    link.symlink_to(jobs.bundle)
    jobs.bundle = link
    assert jobs.run(ACME) == EXPECTED
    assert "gadget" in jobs.prepare(ACME, requirements="../pyproject.toml").launch.requirements


@pytest.mark.slow
def test_stale_lock(jobs, project):
    uv(project, "lock")
    for old, new, what in [
        ("widget>=1.0.0", "widget>=1.1", "the dependency widget"),
        ('"gadget", ', "", "the dependency gadget"),
        ("core[fast]", "core", "the dependency core"),
        ("=='nt'", "=='posix'", "the dependency absent"),
        ("bolt>=2", "bolt>=1", "the override of bolt"),
        ('"nut<2"', "", "the constraint of nut"),
        ('url = "own"', 'url = "public"', "the source of gadget"),
    ]:
        write(project, {"pyproject.toml": PROJECT.replace(old, new)})
        with pytest.raises(ConfigurationError, match=f"out of date, as {what} .* 'uv lock'"):
            requirements.find("uv.lock", project)
    with pytest.raises(ConfigurationError, match="out of date"):
        jobs.prepare(ACME)
    # Such a job ran before locks were read.
    launch = jobs.prepare(ACME, requirements="../pyproject.toml").launch
    assert "widget>=1.0.0" in launch.requirements
    assert any("out of date" in note and "not locked" in note for note in jobs.notes)

    write(project, {"pyproject.toml": PROJECT.replace("widget>=1.0.0", "Widget >= 1")})
    assert requirements.find("uv.lock", project).lock
    for damage in ("version = 1", "<<<<<<< HEAD", "package = 3", ""):
        (project / "uv.lock").write_text(damage)
        with pytest.raises(ConfigurationError, match=r"uv\.lock (or its|is not valid)"):
            requirements.find("uv.lock", project)
        assert "not locked" in requirements.find(None, project).notes[0]


@pytest.mark.slow
def test_lock_that_uv_has_just_written_is_not_stale(project):
    """With a dynamic version, uv records the dependencies as the build backend rewrote them."""
    backend = """
        import pathlib
        def prepare_metadata_for_build_editable(folder, config_settings=None):
            (info := pathlib.Path(folder, "acme-1.dist-info")).mkdir()
            (info / "METADATA").write_text(pathlib.Path("METADATA").read_text().lstrip())
            return info.name
    """
    metadata = """
        Metadata-Version: 2.1
        Name: acme
        Version: 1
        Provides-Extra: a
        Provides-Extra: all
        Requires-Dist: bolt<3,>=1
        Requires-Dist: nut; python_version < '3.13'
        Requires-Dist: widget; extra == 'a'
        Requires-Dist: widget; extra == 'all'
    """
    text = """
        build-system = {requires = [], build-backend = "backend", backend-path = ["."]}
        tool.uv.index = [{url = "public", default = true}]
        [project]
        name = "acme"
        dynamic = ["version"]
        requires-python = ">=3.11"
        dependencies = ["Bolt >=1.0", "bolt<3", "nut; python_version <= '3.12'"]
        optional-dependencies = {a = ["widget"], all = ["acme[a]"]}
    """
    write(project, {"backend.py": backend, "METADATA": metadata, "pyproject.toml": text})
    uv(project, "lock")
    assert requirements.find("uv.lock", project).names == {"bolt", "nut"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        "import json, yaml",
        "try: import acme\n except ImportError: pass",
        "if False: import widget",
        "import helper; helper.used()",
    ],
)
def test_job_that_does_without_the_project_above_is_left_alone(jobs, project, body):
    write(project, {"uv.lock": "damaged"})
    jobs.write("helper.py", "def used(): pass\ndef unused(): import widget")
    launch = jobs.prepare(f"def main():\n {body}\ndef other(): import acme").launch
    assert (launch.packages, launch.requirements, jobs.notes) == (Packages.PRESENT, [], [])


@pytest.mark.slow
def test_import_in_a_helper_that_is_called_counts(jobs, project):
    jobs.write("helper.py", "def used(): inner()\ndef inner(): import widget")
    assert "gadget" in jobs.prepare("import helper\ndef main(): helper.used()").launch.requirements


@pytest.mark.slow
def test_own_package_is_never_advised_from_an_index(jobs, project):
    jobs.write("requirements.txt", "")
    advice = f"your own code, in {project}/src/acme.*requirements='{project}/pyproject.toml'"
    with pytest.raises(EnvironmentSetupError, match=advice) as raised:
        jobs.run(ACME)
    assert "add the line" not in str(raised.value)
    (project / "pyproject.toml").rename(project / "setup.py")
    assert "describe it in" in str(jobs.prepare(ACME).launch.function_env)


@pytest.mark.slow
def test_own_package_that_the_worker_has_from_elsewhere(jobs, index, tmp_path, monkeypatch):
    write(tmp_path, {"plugins/hooks.py": ""})
    packages = tmp_path / "site-packages"
    wheel = build_wheel(tmp_path / "dist", "internal", "1.0")
    uv(tmp_path, "pip", "install", "--offline", "--target", packages, wheel)
    for folder in (tmp_path / "plugins", packages):
        monkeypatch.syspath_prepend(folder)
    source = "def main(name):\n if not name: import hooks, internal, yaml\n __import__(name)"
    for name, advice in [
        ("hooks", f"your own code, in {tmp_path}/plugins/hooks.py"),
        ("internal", "not from an index, so require it as 'internal @ URL'"),
        ("yaml", "add the line 'pyyaml'"),
    ]:
        with pytest.raises(EnvironmentSetupError, match=advice):
            jobs.run(source, name, requirements=["widget"])


@pytest.mark.slow
def test_override_of_a_project_beside_the_dag_is_obeyed(jobs, index):
    text = 'project.dependencies = ["widget"]\ntool.uv.override-dependencies = ["widget==1.0"]'
    jobs.write("pyproject.toml", text)
    assert jobs.run("def main():\n import widget\n return widget.VERSION") == "1.0"


@pytest.mark.slow
def test_script_in_a_package_gets_its_projects_dependencies(jobs, index):
    script = "src/trainer/train.py"
    source = """
        import airflow_provider_kinetic as kinetic

        @kinetic.run(accelerator="cpu")
        def train():
            import widget
            return widget.VERSION
        print("RESULT", train())
    """
    text = 'project = {name = "trainer", version = "1", dependencies = ["widget"]}'
    files = {script: source, "src/trainer/__init__.py": "", "pyproject.toml": text}
    write(jobs.bundle, files)
    env = os.environ | jobs.connection["env"] | {"HOME": str(jobs.folder)}
    output = subprocess.check_output([sys.executable, script], cwd=jobs.bundle, env=env, text=True)
    assert "RESULT 2.0" in output.splitlines()


@pytest.mark.slow
def test_framework_that_the_worker_lacks_is_installed(jobs, index):
    build_wheel(index, "jax", "0.1")
    assert jobs.run("def main():\n import jax\n return jax.VERSION") == "0.1"
    optional = "def main():\n try: import jax\n except ImportError: pass"
    assert jobs.prepare(optional).launch.packages is Packages.PRESENT


@pytest.mark.slow
def test_password_of_a_projects_index_is_in_no_log_and_no_store(jobs, project):
    publish(project / "served" / "private", "gadget", "1.0")
    handler = partial(Handler, directory=project / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://{LOGIN}@127.0.0.1:{server.server_port}/private"
        write(project, {"pyproject.toml": PROJECT.replace('url = "own"', f'url = "{url}"')})
        jobs.connection["env"] = {}
        uv(project, "lock")
        assert jobs.run(ACME) == EXPECTED
        text = (project / "pyproject.toml").read_text()
        write(project, {"pyproject.toml": text.replace(f"{LOGIN}@", "")})
        names = ("UV_INDEX_OWN_USERNAME", "UV_INDEX_OWN_PASSWORD")
        login = dict(zip(names, LOGIN.split(":"), strict=True))
        assert jobs.run(ACME, env_vars=login) == EXPECTED
        server.shutdown()
    stored = [path.read_bytes() for path in (project / "store").rglob("*") if path.is_file()]
    for secret in ("s3cr3t", base64.b64encode(LOGIN.encode()).decode()):
        assert secret not in f"{jobs.lines} {jobs.notes} {stored}"


@pytest.mark.parametrize(
    ("files", "tool", "expected"),
    [
        ("src/a/b/c.py src/single.py src/data/x.csv other/__init__.py", "", "src/a src/single.py"),
        ("a/__init__.py my_app/b.py c.py tests/__init__.py setup.py x/y.py", "", "a c.py my_app"),
        ("lib/a/__init__.py b.py", 'setuptools.packages.find.where = ["lib"]', "lib/a"),
        ("py/a/__init__.py py/b.py", 'hatch.build.targets.wheel.packages = ["py/a"]', "py/a"),
        ("src/__init__.py src/a.py", "", "src src/a.py"),
    ],
)
def test_own_packages(tmp_path, files, tool, expected):
    write(tmp_path, dict.fromkeys(files.split(), ""))
    write(tmp_path, {"pyproject.toml": f'project.name = "My.App"\n[tool]\n{tool}'})
    found = requirements.find("pyproject.toml", tmp_path).packages
    assert sorted(found) == [tmp_path / name for name in expected.split()]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("poetry.lock", "", "Poetry's format.*poetry export"),
        ("pyproject.toml", "[tool.poetry.dependencies]", "Poetry's format.*poetry export"),
        ("environment.yml", "dependencies: []", "conda's format.*pip list --format=freeze"),
        ("requirements.txt", "-r conda-lock.yml", "conda's format"),
        ("Pipfile.lock", "{}", "pipenv requirements"),
        ("pylock.toml", "", "uv export"),
        ("uv.lock", "", "There is no .*pyproject.toml"),
        ("requirements.txt", "-e ./lib[absent]", "no extra named 'absent'"),
        (
            "pyproject.toml",
            "project.requires-python = 'three'",
            "requires-python that is not valid",
        ),
        ("pyproject.toml", "project.dependencies = ['a b']", "is not a requirement"),
        ("source", "{path = 'lib'}", "must be compiled"),
        ("source", "{path = 'old'}", "no pyproject.toml with a"),
        ("source", "{path = 'absent'}", "which this machine does not have"),
        ("source", "{workspace = true}", "no such member"),
        ("source", "{index = 'torch'}", "'torch', which is not declared"),
    ],
)
def test_what_a_job_cannot_install_is_refused_by_name(tmp_path, name, text, expected):
    if name == "source":
        name, text = "pyproject.toml", f"project.dependencies = ['a']\ntool.uv.sources.a = {text}"
    compiled = "project.name = 'a'\nbuild-system.build-backend = 'maturin'"
    write(tmp_path, {name: text, "lib/pyproject.toml": compiled, "old/setup.py": ""})
    with pytest.raises(ConfigurationError, match=expected):
        requirements.find(name, tmp_path)


def test_index_of_an_extra_chooses_the_cuda_of_jax(tmp_path):
    text = """
        project = {name = "p", optional-dependencies = {cpu = ["torch"], gpu = ["torch", "jax"]}}
        [tool.uv]
        sources.torch = [{index = "cpu", extra = "cpu"}, {index = "gpu", extra = "gpu"}]
        index = [
            {name = "cpu", url = "http://127.0.0.1/cpu", explicit = true},
            {name = "gpu", url = "http://127.0.0.1/cu126", explicit = true},
        ]
    """
    write(tmp_path, {"pyproject.toml": text})
    needs = requirements.find([".[gpu]"], tmp_path)
    assert needs.uv_settings["sources"] == {"torch": [{"index": "gpu"}]}
    assert frameworks.to_add(needs, set(), "gpu", "jax") == ["jax[cuda12]"]


TEXT = st.text("a.=#'\"\\\n\t\0\x1b\x7fé\u2028🙂")
VALUES = st.recursive(
    TEXT | st.booleans(), lambda v: st.lists(v) | st.dictionaries(TEXT, v), max_leaves=5
)


@settings(max_examples=30)
@given(VALUES)
def test_settings_reach_uv_as_they_were_written(value):
    written = uv_settings.pyproject({"config-settings": value}, [], {})
    assert tomllib.loads(written)["tool"]["uv"] == {"config-settings": value}


def test_member_that_is_needed_under_a_marker_and_also_without_one_brings_its_packages(tmp_path):
    needs = {".": ["a; os_name == 'nt'", "b"], "a": ["nut", "b"], "b": ["a"]}
    for folder, lines in needs.items():
        (tmp_path / folder).mkdir(exist_ok=True)
        name = "acme" if folder == "." else folder
        text = f'project = {{name = "{name}", version = "1", dependencies = {json.dumps(lines)}}}'
        if folder == ".":
            text += '\n[tool.uv]\nworkspace.members = ["a", "b"]'
            text += "\nsources = {a = {workspace = true}, b = {workspace = true}}"
        (tmp_path / folder / "pyproject.toml").write_text(text)
    assert "nut" in requirements.find("pyproject.toml", tmp_path).lines.requirements
