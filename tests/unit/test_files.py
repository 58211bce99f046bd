"""Which files travel with a job, and where the job finds them."""

import dataclasses
import importlib
import io
import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic.core.archive import zip_files
from airflow_provider_kinetic.core.payload.files import selection
from airflow_provider_kinetic.core.payload.inputs import staging
from airflow_provider_kinetic.core.payload.sources import Sources
from airflow_provider_kinetic.exceptions import ConfigurationError, KineticError, PackagingError
from airflow_provider_kinetic.execution import identity
from airflow_provider_kinetic.runtime.contract.left_behind import Reason
from airflow_provider_kinetic.runtime.contract.secrets import may_hold_credentials
from airflow_provider_kinetic.runtime.stores import Stores
from tests.hosts import contents
from tests.selections import left, selection_of, sent, write

LARGE = "x" * (2**20 + 1)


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
    assert left(found) == {"../acme/key.pem": "credentials", "../acme/old": "ignored"}
    assert "jax" in found.reachable({"acme.model"})
    assert found.file_of("other") is None
    with pytest.raises(PackagingError, match=r"module acme\.old\.a, which .*kineticignore line 1"):
        sent(found, ["acme.old.a"])


def test_package_in_the_bundle_is_sent_though_airflow_ignores_it(tmp_path):
    write(
        tmp_path, {".airflowignore": "src/\nold/\n*.txt", "src/ns/a/b.txt": "", "old/stray.py": ""}
    )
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


def test_smallest_files_travel_first_and_code_always_does(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "MAX_SOURCE_BYTES", 100)
    sizes = {"dag.py": 50, "a.bin": 31, "data/b.bin": 30, "data/c.bin": 10}
    write(tmp_path, {name: "#" * size for name, size in sizes.items()})
    assert sent(Sources(tmp_path)) == {"dag.py", "data/b.bin", "data/c.bin"}
    assert left(Sources(tmp_path)) == {"a.bin": "over_limit"}


DAG = "from airflow.sdk import DAG"
TEAMS = {
    "root_dag.py": DAG,
    "root.csv": "",
    "conf/base.yaml": "",
    "tables/rows.csv": "",
    "shared/__init__.py": "",
    "shared/assets/words.txt": "",
    "teams/a/dag.py": DAG,
    "teams/a/deep/labels.txt": "",
    "teams/b/dags/dag.py": DAG,
    "teams/b/sql/salaries.sql": "",
    "teams/b/conf/b.yaml": "",
}


@pytest.mark.parametrize(
    ("folder", "imported", "expected"),
    [
        ("teams/a", [], ["teams/a/deep/labels.txt"]),
        (
            "teams/a",
            ["shared", "teams.a.dag"],
            ["teams/a/deep/labels.txt", "shared/assets/words.txt"],
        ),
        (".", [], ["root.csv", "tables/rows.csv", "shared/assets/words.txt"]),
    ],
)
def test_job_gets_all_code_and_only_its_own_other_files(tmp_path, folder, imported, expected):
    write(tmp_path, TEAMS)
    chosen = selection_of(Sources(tmp_path, working_dir=tmp_path / folder), imported)
    code = [name for name in TEAMS if name.endswith(".py")]
    assert set(chosen.sent) == {*code, "conf/base.yaml", *expected}
    assert chosen.left_behind == dict.fromkeys(TEAMS.keys() - chosen.sent.keys(), Reason.ELSEWHERE)


def test_store_gets_nothing_of_another_team_and_no_credentials(jobs):
    private = {
        "finance/sql/salaries.sql": "select hunter2",
        "finance/config/rates.yaml": "rate: hunter2",
        "kube_config.yaml": "kind: Config\nclusters: []\nusers:\n- user:\n    token: hunter2",
        "dbt/profiles.yml": "prod:\n  password: hunter2",
    }
    write(jobs.bundle, private | {"finance/dag.py": DAG, "labels.txt": "cat"})
    jobs.prepare("def main(): pass")
    stored = (path for path in Path(jobs.profile.site.store).rglob("*") if path.is_file())
    (archive,) = map(zipfile.ZipFile, filter(zipfile.is_zipfile, stored))
    assert archive.read("labels.txt") == b"cat"
    assert not [name for name in archive.namelist() if b"hunter2" in archive.read(name)]


def test_line_adds_a_file_or_a_folder_from_elsewhere(tmp_path):
    write(tmp_path, TEAMS | {".kineticignore": "!tables/\n!salaries.sql"})
    stay = left(Sources(tmp_path, working_dir=tmp_path / "teams/a"))
    assert set(stay) == {"../../root.csv", "../../shared/assets/words.txt", "../b/conf/b.yaml"}


def test_data_of_the_call_is_not_sent_twice(tmp_path):
    write(tmp_path, dict.fromkeys(["a.csv", "b.csv", "images/1.png"], ""))
    data = [".", "a.csv", tmp_path / "images", "gs://bucket/b.csv"]
    assert left(Sources(tmp_path), data=data) == {"a.csv": "data", "images/1.png": "data"}


def test_folder_with_too_many_files_is_one_name_unless_a_line_adds_it(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "MAX_FILES", 5)
    flat, deep = ([f"{form.format(n)}.png" for n in range(6)] for form in ("flat/{}", "deep/{}/a"))
    write(tmp_path, dict.fromkeys(["dag.py", *flat, *deep], ""))
    assert selection_of(Sources(tmp_path)).left_behind == dict.fromkeys(
        ["flat/", "deep/"], Reason.CROWDED
    )
    write(tmp_path, {".kineticignore": "!deep/\n!flat/**"})
    assert sent(Sources(tmp_path)) == {"dag.py", *flat, *deep}


def test_job_is_not_made_of_two_commits_when_git_sync_moves_its_link(jobs):
    commit = jobs.bundle.rename(jobs.folder / "first")
    jobs.bundle.symlink_to(commit)
    request = jobs.request("def main():\n import helper")
    loaded_after = jobs.bundle.lstat().st_ctime
    call = dataclasses.replace(request.call, loaded_after=loaded_after)
    jobs.request = lambda *_: dataclasses.replace(request, call=call)
    jobs.prepare(None)

    write(jobs.folder / "second", {"helper.py": ""})
    time.sleep(0.02)  # A file's times advance in ticks.
    jobs.bundle.unlink()
    jobs.bundle.symlink_to(jobs.folder / "second")
    with pytest.raises(KineticError, match="moved after the DAG file was read") as raised:
        jobs.prepare(None)
    assert raised.value.retryable


def test_archive_is_the_same_wherever_the_project_is_and_through_a_link(tmp_path):
    archives = set()
    for place in ("one", "deeper/two"):
        write(tmp_path / place, {"dags/a/dag.py": "", "src/acme/__init__.py": ""})
        link = tmp_path / f"link-{len(place)}"
        link.symlink_to(tmp_path / place / "dags")
        for root in (link, link.resolve()):
            found = Sources(root, working_dir=link / "a", packages=[tmp_path / place / "src/acme"])
            assert (found.working_dir, found.import_roots) == ("dags/a", ["dags", "src"])
            archives.add(zip_files(selection_of(found).sent, {}))
    (archive,) = archives
    names = zipfile.ZipFile(io.BytesIO(archive)).namelist()
    assert names == ["dags/a/dag.py", "src/acme/__init__.py"]


AROUND_A_SCRIPT = {"scripts/train.py": "", "conf/a.yaml": "", "labels.txt": "", "other/b.py": ""}


def test_script_that_is_run_from_its_project_gets_the_projects_files(tmp_path):
    write(tmp_path, {**AROUND_A_SCRIPT, ".git/config": "", ".env": "", "data/rows.csv": ""})
    found = Sources(tmp_path / "scripts", working_dir=tmp_path)
    assert sent(found) == {*AROUND_A_SCRIPT, "data/rows.csv"}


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


def test_script_that_is_run_from_another_folder_gets_only_its_conf_folder(tmp_path):
    write(tmp_path / "run", AROUND_A_SCRIPT)
    write(tmp_path, {"code/main.py": ""})
    found = Sources(tmp_path / "code", working_dir=tmp_path / "run")
    assert sent(found) == {"conf/a.yaml", "../code/main.py"}


@pytest.mark.parametrize("place", ["temporary", "home", "above home", "crowded"])
def test_script_that_is_run_from_a_wide_folder_sends_only_its_own(tmp_path, monkeypatch, place):
    write(tmp_path, {**AROUND_A_SCRIPT, "pyproject.toml": "[project]", "scripts/a.sh": ""})
    if "home" in place:
        monkeypatch.setenv("HOME", str(tmp_path if place == "home" else tmp_path / "other"))
    elif place == "temporary":
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    else:
        monkeypatch.setattr(selection, "MAX_FILES", 1)
        write(tmp_path, {f"{number}.png": "" for number in range(10)})
    found = Sources(tmp_path / "scripts", working_dir=tmp_path)
    assert sent(found, script_dir=found.root) == {"scripts/train.py", "scripts/a.sh"}


@pytest.mark.parametrize("home", [".", "users/me"])
def test_script_in_a_home_sends_only_what_it_uses(tmp_path, monkeypatch, home):
    monkeypatch.setenv("HOME", str(tmp_path / home))
    used = ["train.py", "conf/a.yaml", "loose/a.py", "loose/a.txt", "plugins/__init__.py"]
    others = ["tax.pdf", "runs/a.yaml", "Documents/tax.yaml", "users/me/other/main.py"]
    write(tmp_path, dict.fromkeys(used + others, ""))
    found = Sources(tmp_path)
    assert sent(found, ["loose.a"]) == set(used)
    assert set(left(found, ["loose.a"])) == {"tax.pdf", "runs", "Documents", "users"}
    write(tmp_path, {".kineticignore": "!runs/"})
    assert sent(found, ["loose.a"]) == {*used, "runs/a.yaml"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_file_whose_name_is_not_utf8_stays_behind(tmp_path):
    write(tmp_path, {(name := os.fsdecode(b"caf\xe9.yaml")): "", "thé.yaml": ""})
    chosen = selection_of(Sources(tmp_path))
    archive = zipfile.ZipFile(io.BytesIO(zip_files(chosen.sent, chosen.left_behind)))
    assert "thé.yaml" in archive.namelist()
    assert chosen.left_behind == {name: Reason.UNREADABLE}


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["bin/run", "--vocabulary=data/a b.txt"], {"bin/run", "data/a b.txt"}),
        (["python", "tools/train.py"], {"tools/train.py", "tools/layers.py"}),
        (["python", "-m", "pkg"], {"pkg/__main__.py"}),
        (["x", "data/big.bin", "@data/a b.txt"], {"data/big.bin", "data/a b.txt"}),
        (["python", "../outside/fit.py"], {"../outside/fit.py", "../outside/near.py"}),
        (
            ["bash", "scripts/launch.sh"],
            {"scripts/launch.sh", "scripts/env"},
        ),
        (["x", "data", "absent.txt", "", "y" * 5000, "a\0b", "-m", "."], set()),
        (["x", "DAGS/bin/run", "--program=DAGS/bin/run"], set()),
        (["x", "data/key.pem", "data/old.txt", "data/.rc"], set()),
    ],
)
def test_files_that_a_command_names_are_sent(tmp_path, command, expected):
    files = {
        ".airflowignore": "scripts/\ntools/\nbin/\npkg/",
        ".kineticignore": "old.txt",
        "scripts/launch.sh": "",
        "tools/train.py": "import layers",
        "data/big.bin": LARGE,
        "../outside/fit.py": "import near",
    }
    empty = ["scripts/env", "bin/run", "tools/layers.py", "pkg/__main__.py", "data/a b.txt"]
    empty += ["data/key.pem", "data/old.txt", "../outside/near.py", "../far/far.py"]
    empty += ["data/.rc"]
    (tmp_path / "dags/team").mkdir(parents=True)
    write(tmp_path / "dags", files | dict.fromkeys(empty, ""))
    # From a folder of its own, so that nothing travels for being beside the DAG file.
    command = [word.replace("DAGS", str(tmp_path / "dags")) for word in command]
    command = [re.sub(r"^(-.*=|@|)(?=[\w.]+/)", r"\1../", word) for word in command]
    folder = "." if "pkg" in command else "team"
    found = Sources(tmp_path / "dags", working_dir=tmp_path / "dags" / folder, command=command)
    chosen = selection_of(found)
    names = {os.path.relpath(path, tmp_path / "dags") for path in chosen.sent.values()}
    assert expected <= names if folder == "." else names == expected
    for name in ("../data/key.pem", "../data/old.txt"):
        assert name not in command or name in left(found)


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


def test_credentials_stay_behind_unless_a_line_names_them(tmp_path):
    files = {"a.yaml": "url: x://app:${PW}@db", "b.yaml": "url: x://app:hunter2@db", ".env": ""}
    write(tmp_path, files | {".kineticignore": "!*"})
    assert (sent(Sources(tmp_path)), left(Sources(tmp_path))) == (
        {"a.yaml"},
        {"b.yaml": "credentials"},
    )
    write(tmp_path, {".kineticignore": "!b.yaml\n!.env"})
    assert sent(Sources(tmp_path)) == set(files)


@pytest.mark.parametrize("text", ["", "x,y\n", "x;y\n1;2,1\n"])
def test_tutorial_refuses_points_that_it_cannot_read(tmp_path, text):
    train = runpy.run_path(Path(__file__).parents[2] / "dags/first/first.py")["train"].function
    write(tmp_path, {"points.csv": text})
    with pytest.raises(ValueError, match="needs the header x,y"):
        train(tmp_path / "points.csv")


def test_missing_data_names_the_folder_where_its_path_starts(tmp_path):
    def refusal(path):
        with pytest.raises(ConfigurationError) as error:
            staging.stage([kinetic.Data(path)], {}, tmp_path, Stores(), None, print)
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
    root, folder = identity.folders(context)
    found = Sources(root, working_dir=folder, dag_zip=identity.dag_zip(context))
    assert found.route_to_airflow("packed.tainted") == ["packed.tainted", "airflow.sdk"]
    assert run_in(jobs, folder, module.main, dag_zip=file) == [128, "words", "beside"]


def test_own_module_that_is_named_like_an_installed_one_is_sent(tmp_path, monkeypatch):
    write(tmp_path, {"tokenizers.py": "import regex"})
    monkeypatch.delitem(sys.modules, "tokenizers", raising=False)
    found = Sources(tmp_path)
    assert found.reachable({"tokenizers"}) == {"tokenizers", "regex"}
    assert sent(found, {"tokenizers"}, {"tokenizers"}) == {"tokenizers.py"}
