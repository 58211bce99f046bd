"""Reading requirements, and the environments that are built from them."""

import dataclasses
import hashlib
import importlib.util
import io
import os
import re
import shutil
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_kinetic.core import text_files
from airflow_provider_kinetic.core.payload.environment import (
    frameworks,
    requirement_files,
    requirements,
)
from airflow_provider_kinetic.exceptions import (
    ConfigurationError,
    EnvironmentSetupError,
    KineticError,
)
from airflow_provider_kinetic.runtime.install import installer as installing
from airflow_provider_kinetic.runtime.install.environments import is_satisfied
from airflow_provider_kinetic.runtime.install.installer import Installer, InstallSpec
from airflow_provider_kinetic.runtime.process.log import JobLog
from airflow_provider_kinetic.runtime.process.masking import Masker
from airflow_provider_kinetic.runtime.process.supervisor import Supervisor
from tests.jobs import build_wheel
from tests.projects import publish

EXTRA = "Provides-Extra: more\nRequires-Dist: widget; extra == 'more'\n"
WIDGET = "def main():\n import sys, widget\n return widget.VERSION, sys.prefix"
LINES = ["numpy==2.3.0", "keras-hub[extra]>=0.3 ; python_version >= '3.11'", "six --hash=sha256:ab"]


@pytest.mark.slow
def test_discovered_file_builds_a_cached_environment(jobs, index):
    jobs.write("requirements.txt", "apache-airflow==3.1.0\nairflow_provider_kinetic\nwidget==1.0\n")
    with (jobs.bundle / "requirements.txt").open("a") as file:
        file.write("-c http://127.0.0.1:9/apache/airflow/constraints-3.1.0/constraints-3.11.txt")
    version, prefix = jobs.run(WIDGET)
    assert version == "1.0"
    assert importlib.util.find_spec("widget") is None

    jobs.lines.clear()
    jobs.write("requirements.txt", "# Only a comment changed.\r\nwidget==1.0\r\n")
    assert jobs.run(WIDGET) == ["1.0", prefix]
    assert jobs.lines == [f"Using the cached environment {prefix}"]

    jobs.write("requirements.txt", "widget==2.0")
    version, other = jobs.run(WIDGET)
    assert (version, other != prefix) == ("2.0", True)


@pytest.mark.slow
def test_jobs_that_start_together_build_once(jobs, index):
    started = [jobs.start(WIDGET, requirements=["widget"]) for _ in range(4)]
    assert len({tuple(jobs.result(job)) for job in started}) == 1
    assert sum(line.startswith("Installing") for line in jobs.lines) == 1


@pytest.mark.slow
def test_half_built_environment_is_built_again(jobs, index, tmp_path):
    jobs.run(WIDGET, requirements=["widget"])
    for name in (".complete", "widget.py"):
        next((tmp_path / "cache").glob(f"*/environments/**/{name}")).unlink()
    assert jobs.run(WIDGET, requirements=["widget"])[0] == "2.0"


@pytest.mark.slow
def test_constraints_hold(jobs, index):
    jobs.write("pins/constraints.txt", "widget<2")
    jobs.write("pins/job.txt", "-c constraints.txt\nwidget")
    assert jobs.run(WIDGET, requirements="pins/job.txt")[0] == "1.0"


@pytest.mark.slow
@pytest.mark.parametrize("given", [None, []])
def test_no_requirements_means_the_workers_packages(jobs, given):
    jobs.write("requirements.txt", "apache-airflow" if given is None else "absent")
    assert jobs.run("import sys\ndef main(): return sys.prefix", requirements=given) == sys.prefix


@pytest.mark.slow
def test_requirement_that_cannot_be_installed(jobs, index):
    path = jobs.write("requirements.txt", "widget==9")
    with pytest.raises(EnvironmentSetupError, match=rf"widget==9.*; correct {path}\.$") as raised:
        jobs.run(WIDGET)
    assert not raised.value.retryable
    assert "\n" not in str(raised.value)


@pytest.mark.slow
def test_unreachable_index_may_be_retried_and_its_password_is_masked(jobs, index):
    url = "http://user:index-password@127.0.0.1:9/simple"
    jobs.connection["env"] = {"UV_DEFAULT_INDEX": url, "UV_HTTP_RETRIES": "0"}
    with pytest.raises(EnvironmentSetupError, match="check the package index") as raised:
        jobs.run(WIDGET, requirements=["widget"])
    assert raised.value.retryable
    assert "index-password" not in f"{raised.value} {jobs.lines}"


@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    ending=st.sampled_from(["", "  ", "\t# café", "\xa0", "\n", "\n# a comment \\"]),
    wrapped=st.booleans(),
)
def test_file_reads_the_same_however_it_is_saved(
    tmp_path_factory, encoding, newline, ending, wrapped
):
    text = "\n".join(line.replace(" ", " \\\n    " if wrapped else " ") + ending for line in LINES)
    path = tmp_path_factory.mktemp("saved") / "requirements.txt"
    path.write_bytes(text.replace("\n", newline).encode(encoding))
    if (encoding, ending) == ("cp1252", "\xa0"):  # Only a comment may be in such an encoding.
        with pytest.raises(ConfigurationError, match=r"line 1: .* is not a requirement"):
            requirement_files.read_file(path)
    else:
        assert requirement_files.read_file(path).requirements == LINES


@pytest.mark.parametrize("text", ["", "six", "a\r", "six # ½ café", "six # coding: cp1252 é"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be"]
)
def test_very_short_file_is_decoded_exactly(text, encoding):
    assert text_files.decode(text.encode(encoding)) == text


def test_comment_in_another_code_page_does_no_harm(tmp_path):
    (path := tmp_path / "requirements.txt").write_bytes("six # データ、\njax".encode("shift_jis"))
    assert requirement_files.read_file(path).requirements == ["six", "jax"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_may_hold_any_character(encoding):
    assert text_files.decode("six # 依赖 €".encode(encoding)) == "six # 依赖 €"


@given(st.text(alphabet="-rc=ab./\\#[]; \n@:\0"))
def test_any_text_is_read_or_refused_clearly(tmp_path_factory, text):
    try:
        lines = requirement_files.read_list([text], tmp_path_factory.getbasetemp() / "absent")
    except ConfigurationError:
        return
    assert all(line and line == line.strip() for line in lines.requirements)


def test_path_that_starts_with_a_tilde_and_names_no_user_is_relative(tmp_path):
    (tmp_path / "~old.txt").write_text("six")
    assert requirements.find("~old.txt", tmp_path).lines.requirements == ["six"]


def test_pyproject_is_found_when_there_is_no_requirements_file(tmp_path):
    text = '\ufeff[project]\r\ndependencies = ["six>=1", "apache-airflow-providers-google"]'
    (tmp_path / "pyproject.toml").write_text(text)
    assert requirements.find(None, tmp_path).lines.requirements == ["six>=1"]
    named = requirements.find("pyproject.toml", tmp_path)
    assert named.names == {"six", "apache-airflow-providers-google"}
    assert named.notes[0].startswith("The job installs Airflow too")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("requirements.txt", "six\nnumpy=2.0", "line 2: 'numpy=2.0' is not a requirement"),
        ("requirements.txt", "-r requirements.txt", "includes a file that includes it"),
        ("requirements.txt", "-r absent.txt", "absent.txt cannot be read"),
        ("requirements.txt", "-e .", "cannot be used in a job"),
        ("requirements.txt", "./vendor/pkg", "is a path"),
        ("requirements.txt", "pkg-1.0-py3-none-any.whl", "is a file"),
        ("requirements.txt", "x" * 2**21, "over 1 MiB"),
        ("pyproject.toml", "project.dependencies = ['a']\ntool.uv.sources.a = ''", "not a table"),
        ("pyproject.toml", "[project", "not valid TOML"),
        ("pyproject.toml", "[project]\ndynamic = ['dependencies']", "no plain list"),
    ],
    ids=range(10),
)
def test_bad_file(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigurationError, match=expected):
        requirements.find(None, tmp_path)


@pytest.mark.parametrize(
    ("listed", "imports", "kind", "backend", "expected"),
    [
        (["torch"], {"torch"}, "gpu", "jax", []),
        (["keras-hub"], set(), "tpu", "jax", ["keras", "jax[tpu]"]),
        (["keras==3.15.1"], set(), "gpu", "torch", ["torch"]),
        (["keras", "torch==2.9.0"], set(), "gpu", "torch", []),
        (["keras==3.15.1"], set(), "gpu", "tensorflow", ["tensorflow[and-cuda]"]),
        (["jax==0.6.0"], set(), "gpu", "jax", ["jax[cuda12]"]),
        (["jax", "torch"], set(), "gpu", "jax", ["jax[cuda13]"]),
        (["keras", "torch==2.14.1"], set(), "gpu", "jax", ["jax[cuda13]"]),
        (["jax", "torch==2.9.*"], set(), "gpu", "jax", ["jax[cuda12]"]),
        (["jax", "torch>=2,<2.11"], set(), "gpu", "jax", ["jax[cuda12]"]),
        (["jax", "torch==2.13.0+cu126"], set(), "gpu", "jax", ["jax[cuda12]"]),
        (["jax", "nvidia-nccl-cu13==2.28.9"], set(), "gpu", "jax", ["jax[cuda13]"]),
        (["jax[cuda13]"], set(), "gpu", "jax", []),
        (["flax", "jax[cuda12-local]==0.7.2"], set(), "gpu", "jax", []),
        (["six"], {"jax.numpy"}, "cpu", "jax", ["jax"]),
    ],
)
def test_frameworks_are_added_only_when_used(tmp_path, listed, imports, kind, backend, expected):
    needs = requirements.find(listed, tmp_path)
    assert frameworks.to_add(needs, imports, kind, backend) == expected


@pytest.mark.slow
def test_every_form_gives_the_same_environment(jobs, index):
    wheels = index.parent / "own wheels"
    build_wheel(wheels, "gadget", "1.0", metadata=EXTRA)
    shutil.copy(index / "widget-1.0-py3-none-any.whl", wheels)
    shutil.copy(index / "widget-2.0-py3-none-any.whl", wheels)
    digests = [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(wheels.iterdir())]
    plain = "gadget\nwidget==1.0\n"
    jobs.write("base.txt", "gadget[more]")
    jobs.write("pins.txt", "widget<2")
    forms = {
        "plain.txt": plain.encode(),
        "bom.txt": plain.replace("\n", "\r\n").encode("utf-8-sig"),
        "wide.txt": plain.encode("utf-16"),
        "marked.txt": b"# A\ngadget # B\nwidget==1.0; os_name=='posix'\nabsent; os_name=='nt'",
        "nested.txt": b"-r base.txt\n--constraint=pins.txt",
        "hashed.txt": "--require-hashes\ngadget==1.0 \\\n  --hash=sha256:{}\n"
        "widget==1.0 \\\n  --hash=sha256:{}".format(*digests).encode(),
        "options.txt": b"--no-index\n-f '../own wheels' --trusted-host 127.0.0.1 --pre\n"
        b"--prefer-binary\n--only-binary :all:\n" + plain.encode(),
        "pyproject.toml": b"[project]\ndependencies = ['gadget[more]', 'widget<2']",
    }
    shutil.copy(wheels / "gadget-1.0-py3-none-any.whl", index)
    source = """
        from importlib.metadata import distributions
        def main(): return {d.name: d.version for d in distributions() if d.name != "pip"}
    """
    for name, content in forms.items():
        (jobs.bundle / name).write_bytes(content)
        assert jobs.run(source, requirements=name) == {"gadget": "1.0", "widget": "1.0"}, name
    with pytest.raises(EnvironmentSetupError, match="ash mismatch"):
        jobs.run(source, requirements=[f"widget==2.0 --hash=sha256:{digests[1]}"])


@pytest.mark.parametrize(
    ("lines", "constraints", "expected"),
    [
        (
            ["--no-index", "Gadget>=1 --hash=sha256:ab", "absent; os_name == 'nt'"],
            ["absent<1"],
            True,
        ),
        (["gadget[met]"], ["gadget<2"], True),
        (["gadget[more]"], [], False),
        (["gadget>1"], [], False),
        (["packaging"], ["gadget>1"], False),
        (["gadget @ http://127.0.0.1/gadget.whl"], [], False),
        (["http://127.0.0.1/gadget.whl"], [], False),
        (["gadget", "--requirement http://127.0.0.1/more.txt"], [], False),
    ],
)
def test_image_is_taken_to_meet_only_what_it_does(
    tmp_path, monkeypatch, lines, constraints, expected
):
    met = "Provides-Extra: met\nRequires-Dist: gadget[met]; extra == 'met'\n"
    monkeypatch.syspath_prepend(build_wheel(tmp_path, "gadget", "1.0", metadata=EXTRA + met))
    assert is_satisfied(lines, constraints) is expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "file", "remedy"),
    [
        ("from sklearn import svm", "requirements.txt", "add the line 'scikit-learn' to"),
        ("import airflow_extras", "requirements.txt", "add the line 'airflow-extras' to"),
        ("import some_thing.part", "requirements.txt", "add the line 'some-thing' to"),
        ("import PIL", "pyproject.toml", 'add "pillow" to the dependencies in'),
        ("from google.cloud import bigquery", "requirements.txt", "'google-cloud-bigquery' to"),
        ("import widget.part", "requirements.txt", "the version of widget in"),
    ],
)
def test_missing_import_says_which_line_to_add_to_which_file(jobs, index, statement, file, remedy):
    path = jobs.write(file, "widget" if file.endswith("txt") else "project.dependencies=['widget']")
    with pytest.raises(EnvironmentSetupError, match=f"^ModuleNotFoundError: .*{remedy} {path}."):
        jobs.run(f"def main():\n {statement}")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lines", "settings", "expected"),
    [
        ("-i {public}|--extra-index-url {private}|widget", {}, "1.0"),
        ("-i {public}|--extra-index-url {private}|widget>1", {}, "2.0"),
        ("-i {private}|--extra-index-url {public}|widget", {}, "1.0"),
        ("-i {private}|--extra-index-url {public}|widget>1", {}, "2.0"),
        ("-i ${{OURS}}|--extra-index-url {public}|widget", {"OURS": "{private}"}, "1.0"),
        ("widget", {"PIP_INDEX_URL": "{public}", "PIP_EXTRA_INDEX_URL": "{private}"}, "1.0"),
        ("widget", {"PIP_INDEX_URL": "{private}", "PIP_EXTRA_INDEX_URL": "{public}"}, "1.0"),
        ("widget", {"PIP_CONFIG_FILE": "{conf}"}, "1.0"),
    ],
)
def test_public_package_does_not_replace_a_private_one(
    tmp_path, monkeypatch, lines, settings, expected
):
    urls = {name: (tmp_path / name).as_uri() for name in ("public", "private")}
    for name, version in (("public", "2.0"), ("private", "1.0")):
        (folder := tmp_path / name / "widget").mkdir(parents=True)
        wheel = build_wheel(folder, "widget", version)
        (folder / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    (conf := tmp_path / "pip.conf").write_text(
        "[global]\nindex-url = {public}\nextra-index-url =\n  {private}\n".format(**urls)
    )
    monkeypatch.setattr(installing, "_PYPI", re.compile(re.escape(urls["public"])))
    env = {name: text.format(conf=conf, **urls) for name, text in settings.items()}
    supervisor = Supervisor(JobLog(io.BytesIO(), Masker(), tmp_path), None)
    installer = Installer(supervisor, env | {"UV_OFFLINE": "1", "UV_NO_CONFIG": "1"}, tmp_path)
    listed = requirements.find(lines.format(**urls).split("|"), tmp_path).lines
    spec = InstallSpec([*listed.options, *listed.requirements], [], "the test")
    if "PIP_CONFIG_FILE" in env:  # An image that has only pip takes uv from its index.
        (folder := tmp_path / "public" / "uv").mkdir()
        runs_uv = f"import os, sys\ndef main(): os.execv({installer.uv!r}, sys.argv)"
        wheel = build_wheel(folder, "uv", "1.0", runs_uv)
        (folder / "index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
        installer.uv, installer.env["PYTHONPATH"] = None, str(tmp_path / "uv")
    installer.install_into_folder(spec, tmp_path / "target")
    assert (tmp_path / "target" / "widget.py").read_text().strip() == f"VERSION = {expected!r}"


@pytest.mark.slow
def test_local_job_has_a_pip_of_its_own(jobs, index):
    source = """
        import subprocess, sys
        def main():
            commands = (["pip", "freeze"], [sys.executable, "-m", "pip", "freeze"])
            return [subprocess.check_output(each, text=True) for each in commands]
    """
    assert jobs.run(source, requirements=["widget==1.0"]) == ["widget==1.0\n"] * 2


@pytest.mark.parametrize("given", [None, "requirements.txt"])
def test_requirements_inside_a_zipped_dag(tmp_path, given):
    with zipfile.ZipFile(path := tmp_path / "dag.zip", "w") as archive:
        archive.writestr("requirements.txt", "-r more.txt\nwidget==1.0")
        archive.writestr("more.txt", "gadget")
    (tmp_path / "requirements.txt").write_text("another-dags")
    found = requirements.find(given, tmp_path, dag_zip=path)
    assert found.lines.requirements == ["gadget", "widget==1.0"]


@pytest.mark.slow
def test_advice_for_a_module_beside_a_dag_in_a_subfolder(jobs):
    jobs.write("team/helper_mod.py", "x = 1")
    request = jobs.request(jobs.load("def main():\n from helper_mod import x", "team/dag.py"))
    call = dataclasses.replace(request.call, base_dir=jobs.bundle / "team")
    jobs.request = lambda *_: dataclasses.replace(request, call=call)
    with pytest.raises(KineticError, match=r"so import it as team\.helper_mod") as raised:
        jobs.run(None)
    assert "helper-mod" not in str(raised.value)


@pytest.mark.slow
def test_token_in_a_url_is_masked(jobs, index):
    with pytest.raises(EnvironmentSetupError, match="sha=1") as raised:
        jobs.run(WIDGET, requirements=["widget @ http://127.0.0.1:9/widget.zip?sha=1&token=s3cr3t"])
    assert "s3cr3t" not in f"{raised.value} {jobs.lines}"


@pytest.mark.slow
@pytest.mark.parametrize("program", ["uv", "pip"])
def test_hashed_pin_of_jax_keeps_its_version_and_gets_the_accelerators_build(tmp_path, program):
    tpu = "Provides-Extra: tpu\nRequires-Dist: libtpu; extra == 'tpu'\n"
    pinned, _ = (build_wheel(tmp_path, "jax", version, metadata=tpu) for version in ("1.0", "2.0"))
    build_wheel(tmp_path, "libtpu", "1.0")
    lines = [f"jax==1.0 --hash=sha256:{hashlib.sha256(pinned.read_bytes()).hexdigest()}"]
    lines += frameworks.to_add(requirements.find(lines, tmp_path), set(), "tpu", "jax")
    supervisor = Supervisor(JobLog(io.BytesIO(), Masker(), tmp_path), None)
    installer = Installer(
        supervisor, {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}, tmp_path
    )
    installer.uv = installer.uv if program == "uv" else None
    python = ["--python", sys.executable] * (program == "uv")
    installer.install(
        InstallSpec(lines, [], ""), "--no-cache-dir", "--target", tmp_path / "env", *python
    )
    found = {path.stem for path in (tmp_path / "env").glob("*.dist-info")}
    assert found == {"jax-1.0", "libtpu-1.0"}


@pytest.mark.slow
def test_pip_uses_an_index_on_plain_http_that_was_set_for_uv(tmp_path):
    publish(tmp_path / "index", "widget", "1.0")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "index")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # pip trusts loopback by itself, but does not know this spelling of it.
        url = f"http://reader:secret@127.1:{server.server_port}"
        supervisor = Supervisor(JobLog(io.BytesIO(), Masker(), tmp_path), None)
        env = {"UV_DEFAULT_INDEX": url, "PIP_CONFIG_FILE": os.devnull}
        installer = Installer(supervisor, env, tmp_path)
        installer.uv = None
        installer.install(InstallSpec(["widget"], [], ""), "--target", tmp_path / "env")
        server.shutdown()
    assert (tmp_path / "env" / "widget-1.0.dist-info").is_dir()
