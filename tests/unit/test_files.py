"""Which files travel with a job, and where the job finds them."""

import dataclasses
import importlib
import io
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.core.packaging import outside_folder, sources
from airflow_provider_kinetic.core.packaging.archive import zip_files
from airflow_provider_kinetic.core.packaging.sources import Sources
from airflow_provider_kinetic.core.submit import inputs
from airflow_provider_kinetic.exceptions import ConfigurationError, PackagingError, RemoteError
from airflow_provider_kinetic.operators import task_identity
from airflow_provider_kinetic.runtime.contract.secrets import may_hold_credentials
from airflow_provider_kinetic.runtime.stores import Stores
from tests.hosts import contents

LARGE = "x" * (2**20 + 1)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        if text.startswith("#!"):
            (folder / name).chmod(0o755)


def sent(found, imported=()):
    """Return the paths of the shipped files, as the job's working directory sees them."""
    names = found.files(set(imported), set())
    return {os.path.relpath(f"/job/{name}", f"/job/{found.working_dir}") for name in names}


def run_in(jobs, folder, function, **fields):
    request = jobs.request(function)
    call = dataclasses.replace(request.call, base_dir=folder, **fields)
    request = dataclasses.replace(request, call=call)
    jobs.request = lambda *_: request
    return jobs.run(function)


@pytest.mark.slow
def test_job_sees_what_plain_python_sees(jobs):
    project = {
        "pyproject.toml": "",
        "src/acme/__init__.py": "from acme.text import vocabulary",
        "src/acme/__main__.py": "import acme, single\nprint(acme.vocabulary.size(), single.NAME)",
        "src/acme/text/vocabulary.py": (
            "import importlib.resources as r\n"
            "def size(): return len(r.files('acme').joinpath('assets/words.bin').read_bytes())"
        ),
        "src/acme/assets/words.bin": LARGE,
        "src/single.py": "NAME = 'single'",
        "bundle/conf/x.yaml": "rate: 1",
        "bundle/team/configs/deep/speed.json": "{}",
        "bundle/team/scripts/launch.sh": "#!/bin/sh\ncat ../conf/x.yaml",
        "bundle/team/tool": "#!/bin/sh\necho tool",
        "bundle/team/notes.txt": "notes",
        "bundle/team/plots/.gitkeep": "",
    }
    write(jobs.folder, project)
    source = """
        import os, pathlib, subprocess, sys
        def main():
            import acme
            def output(*words): return subprocess.check_output(words, text=True)
            return [
                acme.vocabulary.size(),
                output(sys.executable, "-m", "acme"),
                output("scripts/launch.sh"),
                output("./tool"),
                os.access("notes.txt", os.X_OK),
                open("configs/deep/speed.json").read(),
                os.path.isdir("plots"),
                os.path.samefile(pathlib.Path(__file__).parent, "."),
                os.path.relpath(acme.__file__),
            ]
    """
    function, team = jobs.load(source, "team/dag.py"), jobs.bundle / "team"
    plain = subprocess.check_output(
        [sys.executable, "-B", "-c", "import dag; print(dag.main())"],
        cwd=team,
        env={**os.environ, "PYTHONPATH": str(jobs.folder / "src")},
        text=True,
    )
    (jobs.folder / "pyproject.toml").write_text("project.name = 'acme'")
    assert f"{run_in(jobs, team, function)}\n" == plain
    assert not any("working directory" in line for line in jobs.lines + jobs.notes)


def test_only_the_packages_of_a_project_are_sent(tmp_path):
    files = ["dags/dag.py", "acme/__init__.py", "acme/old/a.py", "acme/data/a.csv", "acme/key.pem"]
    write(tmp_path, dict.fromkeys([*files, "pyproject.toml", "tests/test_a.py", "other.py"], ""))
    write(tmp_path, {".kineticignore": "old/", "acme/model.py": "import jax"})
    found = Sources(tmp_path / "dags", packages=[tmp_path / "acme"])
    assert sent(found) == {
        "dag.py",
        "../acme/__init__.py",
        "../acme/model.py",
        "../acme/data/a.csv",
    }
    assert "../acme/key.pem" in found.notes[0]
    assert "jax" in found.reachable({"acme.model"})
    assert found.file_of("other") is None
    with pytest.raises(PackagingError, match=r"module acme\.old\.a, which .*kineticignore line 1"):
        sent(found, ["acme.old.a"])


def test_package_in_the_bundle_is_sent_though_airflow_ignores_it(tmp_path):
    write(tmp_path, {".airflowignore": "src/", "src/ns/a/b.txt": "", "src/stray.py": ""})
    found = Sources(tmp_path, packages=[tmp_path / "src/ns"])
    assert (sent(found), found.import_roots) == ({"src/ns/a/b.txt"}, [".", "src"])


def test_dag_file_that_is_named_like_the_package_does_not_hide_it(tmp_path, monkeypatch):
    write(tmp_path, {"dags/acme.py": "import airflow", "src/acme/__init__.py": ""})
    for_a_task = Sources(tmp_path / "dags", packages=[tmp_path / "src/acme"])
    assert for_a_task.file_of("acme") == tmp_path / "src/acme/__init__.py"
    assert for_a_task.import_roots == ["src", "dags"]
    monkeypatch.syspath_prepend(tmp_path / "dags")
    for_a_script = Sources(tmp_path / "dags", packages=[tmp_path / "src/acme"])
    assert for_a_script.file_of("acme") == tmp_path / "dags/acme.py"
    assert for_a_script.import_roots == ["dags", "src"]


def test_large_package_data_never_takes_a_job_over_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_SOURCE_BYTES", 2 * 2**20)
    write(tmp_path, {"acme/small.bin": LARGE, "acme/big.bin": LARGE + "x"})
    found = Sources(tmp_path, packages=[tmp_path / "acme"])
    assert sent(found) == {"acme/small.bin"}
    assert "over 1 MiB: acme/big.bin." in found.notes[0]


def test_archive_is_the_same_wherever_the_project_is_and_through_a_link(tmp_path):
    archives = set()
    for place in ("one", "deeper/two"):
        write(tmp_path / place, {"dags/a/dag.py": "", "src/acme/__init__.py": ""})
        link = tmp_path / f"link-{len(place)}"
        link.symlink_to(tmp_path / place / "dags")
        for root in (link, link.resolve()):
            found = Sources(root, working_dir=link / "a", packages=[tmp_path / place / "src/acme"])
            assert (found.working_dir, found.import_roots) == ("dags/a", ["dags", "src"])
            archives.add(zip_files(found.files(set(), set())))
    (archive,) = archives
    names = zipfile.ZipFile(io.BytesIO(archive)).namelist()
    assert names == ["dags/a/dag.py", "src/acme/__init__.py"]


AROUND_A_SCRIPT = {"scripts/train.py": "", "conf/a.yaml": "", "labels.txt": "", "other/b.py": ""}


def test_script_that_is_run_from_its_project_gets_the_projects_files(tmp_path):
    write(tmp_path, {**AROUND_A_SCRIPT, ".git/config": "", ".env": "", "data/rows.csv": ""})
    assert sent(Sources(tmp_path / "scripts", working_dir=tmp_path)) == set(AROUND_A_SCRIPT)


@pytest.mark.slow
def test_job_of_a_script_finds_files_from_its_working_directory(jobs, monkeypatch):
    files = {"scripts/prepare.sh": "#!/bin/sh\necho ready", "configs/base.yaml": "rate: 0.1"}
    write(jobs.bundle, files)
    source = """
        import pathlib, subprocess
        def main():
            ready = subprocess.check_output([pathlib.Path(__file__).with_name("prepare.sh")])
            return ready, pathlib.Path("configs/base.yaml").read_text()
    """
    main = jobs.load(source, "scripts/main.py")
    extra = {"target": "local", "store": jobs.profile.site.store}
    connection = json.dumps({"conn_type": "kinetic", "extra": extra})
    monkeypatch.setenv("AIRFLOW_CONN_KINETIC_DEFAULT", connection)
    monkeypatch.chdir(jobs.bundle)
    assert kinetic.run(accelerator="cpu")(main)() == main() == (b"ready\n", "rate: 0.1")


def test_script_that_is_run_from_another_folder_gets_only_its_settings(tmp_path):
    write(tmp_path / "run", AROUND_A_SCRIPT)
    write(tmp_path, {"code/main.py": ""})
    found = Sources(tmp_path / "code", working_dir=tmp_path / "run")
    assert sent(found) == {"conf/a.yaml", "../code/main.py"}


@pytest.mark.parametrize(
    "place", ["temporary", "home", "above home", "crowded", "heavy", "bad ignore"]
)
def test_script_that_is_run_from_a_wide_folder_sends_only_its_own(tmp_path, monkeypatch, place):
    write(tmp_path, {**AROUND_A_SCRIPT, "pyproject.toml": "[project]"})
    if "home" in place:
        monkeypatch.setenv("HOME", str(tmp_path if place == "home" else tmp_path / "other"))
    elif place == "temporary":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    elif place == "crowded":
        monkeypatch.setattr(outside_folder, "MAX_ENTRIES", 5)
    elif place == "heavy":
        monkeypatch.setattr(outside_folder, "MAX_BYTES", 5)
    elif place == "bad ignore":
        write(tmp_path, {".kineticignore": "a\\"})
    found = Sources(tmp_path / "scripts", working_dir=tmp_path)
    assert sent(found) == {"scripts/train.py"}
    assert f"working directory {tmp_path}, no file outside" in found.notes[0]


@pytest.mark.parametrize("home", [".", "users/me"])
def test_script_in_a_home_sends_only_the_folders_that_it_uses(tmp_path, monkeypatch, home):
    monkeypatch.setenv("HOME", str(tmp_path / home))
    used = ["labels.txt", "conf/a.yaml", "runs/a.yaml", "grids/a.yaml", "loose/a.py"]
    used += ["plugins/__init__.py"]
    others = ["Documents/tax.yaml", "users/me/other/main.py"]
    write(tmp_path, dict.fromkeys(used + others, ""))
    write(tmp_path, {"train.py": """open(f"{HERE}/runs/a.yaml"), HERE / 'grids', "/users/x" """})
    found = Sources(tmp_path)
    assert sent(found, ["loose.a"]) == {"train.py", *used}
    assert "home folder" in found.notes[0]
    write(tmp_path, {".kineticignore": ""})
    assert sent(found) == {"train.py", *used, *others}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_file_whose_name_is_not_utf8_is_logged_and_stays_behind(tmp_path):
    write(tmp_path, {os.fsdecode(b"caf\xe9.yaml"): "", "thé.yaml": ""})
    found = Sources(tmp_path)
    archive = zipfile.ZipFile(io.BytesIO(zip_files(found.files(set(), set()))))
    assert archive.namelist() == ["thé.yaml"]
    assert found.notes == [r"Not sent, as their names are not UTF-8: caf\xe9.yaml"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["bin/run", "--vocabulary=data/a b.txt"], {"bin/run", "data/a b.txt"}),
        (["python", "tools/train.py"], {"tools/train.py", "tools/layers.py"}),
        (["python", "-m", "pkg"], {"pkg/__main__.py"}),
        (["x", "data/big.bin", "@data/a b.txt"], {"data/big.bin", "data/a b.txt"}),
        (["python", "../outside/fit.py"], {"../outside/fit.py", "../outside/near.py"}),
        (["bash", "-ec", "cd . && bin/run>log"], {"bin/run"}),
        (
            ["bash", "scripts/launch.sh"],
            {"scripts/launch.sh", "scripts/env", "tools/train.py", "tools/layers.py"},
        ),
        (["x", "data", "absent.txt", "", "y" * 5000, "a\0b", "-m", "."], set()),
        (["x", "DAGS/bin/run", "--program=DAGS/bin/run"], set()),
        (["x", "data/key.pem", "data/old.txt", "data/.rc"], set()),
    ],
)
def test_files_that_a_command_names_are_sent(tmp_path, command, expected):
    launch = '. "$(dirname "$0")/env"\r\n# cat bin/run\r\npython tools/train.py ../outside/far.py'
    files = {
        ".airflowignore": "scripts/\ntools/\nbin/\npkg/",
        ".kineticignore": "old.txt",
        "scripts/launch.sh": launch,
        "tools/train.py": "import layers",
        "data/big.bin": LARGE,
        "../outside/fit.py": "import near",
    }
    empty = ["scripts/env", "bin/run", "tools/layers.py", "pkg/__main__.py", "data/a b.txt"]
    empty += ["data/key.pem", "data/old.txt", "../outside/near.py", "../outside/far.py"]
    empty += ["data/.rc"]
    (tmp_path / "dags").mkdir()
    write(tmp_path / "dags", files | dict.fromkeys(empty, ""))
    command = [word.replace("DAGS", str(tmp_path / "dags")) for word in command]
    found = Sources(tmp_path / "dags", command=command)
    assert sent(found) == expected
    for name in {"data/key.pem", "data/old.txt", "data/.rc"} & set(command):
        assert any(name in note for note in found.notes)


def test_what_a_commands_script_imports_is_known(tmp_path):
    write(tmp_path, {"tools/train.py": "import layers", "tools/layers.py": "import keras"})
    assert "keras" in Sources(tmp_path, command=["python", "tools/train.py"]).reachable(set())


PLACEHOLDERS = [
    *("${PASSWORD}", "$PGPASSWORD", "$db_password", "${oc.env:DB_PASSWORD}", "${db.password}"),
    *("{{ var.value.db }}", "{{password}}", "{password}", "{}", "%s", "%(password)s", "$(PW)"),
    *("%PASSWORD%", "<your password>", "[YOUR-PASSWORD]", "****", "${PW:?}", "${{ secrets.DB }}"),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_placeholder_is_no_secret(tmp_path, encoding):
    def is_private(text):
        (tmp_path / "config.yaml").write_text(f"a: 1\r\n{text}\r\n", encoding)
        return may_hold_credentials(tmp_path / "config.yaml")

    for value in PLACEHOLDERS:
        assert not is_private(f"url: postgresql://app:{value}@db/x"), value
        assert not is_private(f"url: postgresql://${{oc.env:USER}}:{value}@db/x"), value
        assert not is_private(f'{{"refresh_token": "{value}"}}'), value
        assert is_private(f"a: x://app:{value}@db\nb: x://{value}:hunter2@db"), value
    for value in ("hunter2", "pa$word", "${PW:-hunter2}", "${oc.env:PW,hunter2}", "%40%AB%CD"):
        assert is_private(f"url: postgresql://app:{value}@db/x"), value
    assert is_private('{"refresh_token": "1//0abc"}')
    assert not is_private('{"refresh_token": 5012, "url":"http://db:80","mail":"a@b"}')


@given(st.text("abcXYZ019-_.~!+=", min_size=1), st.sampled_from(["", *PLACEHOLDERS]))
def test_password_is_a_secret_even_beside_a_placeholder(tmp_path_factory, password, placeholder):
    file = tmp_path_factory.getbasetemp() / "settings.ini"
    file.write_text(f"url = redis://:{password}{placeholder}@cache")
    assert may_hold_credentials(file)


def test_files_that_are_held_back_are_logged(jobs):
    files = {"a.yaml": "url: x://app:${PW}@db", "b.yaml": "url: x://app:hunter2@db", ".env": ""}
    write(jobs.bundle, files | {".gitignore": "", "weights.bin": LARGE})
    jobs.prepare("def main(): pass")
    private, large = (note for note in jobs.notes if "not sent" in note)
    assert "credentials: .env, b.yaml. " in private
    assert "1 MiB: weights.bin. " in large
    assert "hunter2" not in private


def test_data_folders_that_stay_behind_are_logged_and_the_remedy_sends_them(tmp_path):
    files = ["images/cats/1.png", "images/dogs/1.png", "rows/about.yaml", "rows/1.csv"]
    files += ["named/1.csv", "conf/a.yaml", "plots/.gitkeep", "../other_team/rows/1.csv"]
    write(tmp_path / "team", dict.fromkeys(files, ""))
    found = Sources(tmp_path, working_dir=tmp_path / "team", command=["x", "named/1.csv"])
    before = sent(found)
    (note,) = found.notes
    assert "not sent with the code: images, rows. " in note
    write(tmp_path / "team", {".kineticignore": "!images/**\n!rows/**"})
    assert sent(found) - before == {"images/cats/1.png", "images/dogs/1.png", "rows/1.csv"}
    assert found.notes == []


def test_missing_data_names_the_folder_where_its_path_starts(tmp_path):
    def refusal(path):
        with pytest.raises(ConfigurationError) as error:
            inputs.stage([kinetic.Data(path)], {}, tmp_path, Stores(), None, print)
        return str(error.value)

    assert refusal("absent").endswith(f"correct the path, which is relative to {tmp_path}.")
    assert refusal(tmp_path / "absent").endswith("correct the path.")


@pytest.mark.slow
def test_returned_files_are_saved_under_their_names_and_the_others_beside_them(jobs):
    write(jobs.bundle, {"team/edited.txt": "old", "team/conf/a.yaml": "", "team/plots/.keep": ""})
    source = """
        import os, shutil
        from pathlib import Path
        import airflow_provider_kinetic as kinetic
        def main():
            os.mkdir("out")
            names = "out/lost.pt ../above.pt edited.txt plots/a.png ../kept.pt copied.pt".split()
            for name in names:
                Path(name).write_text("new")
            shutil.copy("copied.pt", kinetic.output_dir())
            os.symlink(kinetic.output_dir(), "link")
            saved = [Path("plots"), Path("../kept.pt")]
            return saved, [Path("conf/a.yaml"), Path("conf")], __file__
    """
    (plots, kept), as_shipped, file = run_in(
        jobs, jobs.bundle / "team", jobs.load(source, "team/dag.py")
    )
    assert [Path(plots, "a.png").read_text(), Path(kept).read_text()] == ["new", "new"]
    assert as_shipped == ["conf/a.yaml", "conf"]
    assert file.endswith("/source/team/dag.py")
    others = ["_parent_/above.pt", "copied.pt", "edited.txt", "out/lost.pt"]
    returned = ["copied.pt", "kept.pt", "plots/a.png"]
    assert sorted(contents(Path(kept).parent)) == [
        *returned,
        *(f"working-directory/{n}" for n in others),
    ]


ZIPPED = {
    "zipped_dag.py": (
        "import importlib.resources, subprocess, sys\n"
        "from airflow.sdk import DAG\n"
        "from packed import early\n"
        "dag = DAG('zipped')\n"
        "def main():\n"
        "    from packed.late import WIDTH\n"
        "    text = importlib.resources.files('packed').joinpath('words.txt').read_text()\n"
        "    subprocess.run([sys.executable, '-m', 'packed.late'], check=True)\n"
        "    return early.double(WIDTH), text, open('beside.yaml').read()\n"
    ),
    "packed/__init__.py": "",
    "packed/early.py": "def double(x): return 2 * x",
    "packed/late.py": "WIDTH = 64",
    "packed/words.txt": "words",
    "packed/tainted.py": "import airflow.sdk",
}


@pytest.mark.slow
def test_zipped_dag_uses_the_modules_and_files_of_its_zip(jobs, monkeypatch):
    jobs.write("team/beside.yaml", "beside")
    with zipfile.ZipFile(file := jobs.bundle / "team/packed.zip", "w") as archive:
        for name, text in ZIPPED.items():
            archive.writestr(name, text)
    with monkeypatch.context() as patch:  # As Airflow does, only while it loads the file.
        patch.syspath_prepend(file)
        module = importlib.import_module("zipped_dag")
    bundle = SimpleNamespace(path=jobs.bundle)
    context = {"dag": module.dag, "ti": SimpleNamespace(bundle_instance=bundle)}
    root, folder = task_identity.folders(context)
    found = Sources(root, working_dir=folder, dag_zip=task_identity.dag_zip(context))
    assert found.route_to_airflow("packed.tainted") == ["packed.tainted", "airflow.sdk"]
    assert run_in(jobs, folder, module.main, dag_zip=file) == [128, "words", "beside"]


def test_own_module_that_is_named_like_an_installed_one_is_sent(tmp_path, monkeypatch):
    write(tmp_path, {"tokenizers.py": "import regex"})
    monkeypatch.delitem(sys.modules, "tokenizers", raising=False)
    found = Sources(tmp_path)
    assert found.reachable({"tokenizers"}) == {"tokenizers", "regex"}
    assert list(found.files({"tokenizers"}, {"tokenizers"})) == ["tokenizers.py"]


@pytest.mark.slow
def test_relative_path_of_a_file_that_stayed_behind_fails_with_the_remedy(jobs):
    jobs.write("data/rows.csv", "1")
    with pytest.raises(RemoteError, match=r"'data'; .* pass it as Data"):
        jobs.run("import os\ndef main(): return os.listdir('data')")
