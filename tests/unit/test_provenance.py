"""What made a job: as real jobs record it, and as the commands show it after a prune."""

import argparse
import asyncio
import dataclasses
import enum
import json
import linecache
import os
import shutil
import subprocess
import sys
import time
import zipfile
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from pydantic import BaseModel, SecretStr

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic import Data, SecretRef
from airflow_provider_kinetic.core.payload.call.packing import CommandCall
from airflow_provider_kinetic.core.provenance import arguments, git
from airflow_provider_kinetic.core.reports.provenance import JobProvenance
from airflow_provider_kinetic.exceptions import RemoteError
from tests.jobs import build_wheel, bytes_under, new_identity

FIXTURES = Path(__file__).parents[1] / "fixtures"
TRAINS = """
    import airflow_provider_kinetic as kinetic
    def main(*inputs, config=None, epochs=3, name="model.bin"):
        (kinetic.output_dir() / "best").mkdir()
        (model := kinetic.output_dir() / "best" / name).write_text("weights")
        return model
"""


@pytest.fixture(autouse=True)
def _connection(jobs, monkeypatch, tmp_path):
    extra = {"target": "local", "store": str(tmp_path / "store")}
    connection = json.dumps({"conn_type": "kinetic", "extra": extra})
    monkeypatch.setenv("AIRFLOW_CONN_KINETIC_DEFAULT", connection)
    monkeypatch.chdir(tmp_path)


def run_git(folder, *words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    command = ["git", *identity, "-c", "commit.gpgsign=false", *words]
    return subprocess.check_output(command, cwd=folder, text=True).strip()


def commit_all(folder):
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "All"]):
        run_git(folder, *words)
    return run_git(folder, "rev-parse", "HEAD")


def ran(jobs, source, *args, **options):
    """Run a script's job, and return its id and its result."""
    identity = new_identity(owner={"script": "dag_file.py", "function": "main"})
    job = jobs.start(source, *args, identity=identity, **options)
    return job.files.job_id, jobs.result(job)


def recorded(jobs, job_id):
    return JobProvenance.read(jobs.client.store, job_id).to_dict()


def makers(jobs, job_id):
    return {each["names"][0]: each["made_by"] for each in recorded(jobs, job_id)["inputs"]}


@pytest.mark.slow
def test_what_made_a_model_is_known_after_a_prune_and_without_the_repository(
    jobs, index, kinetic_cli, tmp_path
):
    (corpus := tmp_path / "corpus").mkdir()
    for name in ("kept.txt", "edited.txt", "dropped.txt"):
        (corpus / name).write_text(name)
    jobs.write("helper.py", "WIDTH = 8\nDEPTH = 2\n")
    jobs.write("run.sh", "true\n").chmod(0o755)
    jobs.load(TRAINS)
    commit = commit_all(jobs.bundle)
    config = {"optimizer": {"rate": 0.1, "betas": [0.9, 0.99]}, "hf_token": "hunter-0123"}
    options = {"kwargs": {"config": config}, "requirements": ["widget"], "env_vars": {"SEED": "1"}}
    first, _ = ran(jobs, TRAINS, Data(corpus), **options)

    build_wheel(index, "widget", "3.0")
    jobs.write("helper.py", "WIDTH = 16\nDEPTH = 2\n")
    (corpus / "edited.txt").write_text("other")
    (corpus / "dropped.txt").rename(corpus / "new.txt")
    config["optimizer"]["betas"][1] = 0.95
    options |= {"requirements": ["widget>2"], "accelerator": "gpu-l4", "env_vars": {"SEED": "2"}}
    second, _ = ran(jobs, TRAINS, Data(corpus), **options)
    shutil.rmtree(jobs.bundle)
    kinetic_cli("jobs prune --older-than 0 --yes")
    assert not list((tmp_path / "store").glob("jobs/*"))
    assert b"hunter-0123" not in bytes_under(tmp_path / "store")

    (facts,) = kinetic_cli(f"jobs provenance {first} -o json")
    assert (facts["code"]["commit"], facts["code"]["changed"]) == (commit, [])
    assert facts["arguments"] == {
        "inputs[0]": f'Data("{corpus}")',
        "config.optimizer.rate": "0.1",
        "config.optimizer.betas[0]": "0.9",
        "config.optimizer.betas[1]": "0.99",
        "config.hf_token": "***",
        "epochs": "3",
        "name": '"model.bin"',
    }
    assert (facts["state"], facts["hardware"], facts["notes"]) == ("success", "cpu", [])
    assert facts["packages"]["widget"] == "2.0"
    assert facts["python"].count(".") == 2
    assert [(each["source"], each["objects"]) for each in facts["inputs"]] == [(str(corpus), 3)]
    assert f"{commit}, with changes to helper.py\n" in kinetic_cli(f"jobs provenance {second}")

    found = {each["name"]: each for each in kinetic_cli(f"jobs diff {first} {second} -o json")}
    assert {
        name: (found[name]["a"], found[name]["b"]) for name in found.keys() - {"inputs[0]"}
    } == {
        "git commit": (commit, f"{commit}, with changes to helper.py"),
        "config.optimizer.betas[1]": ("0.99", "0.95"),
        "hardware": ("cpu", "cpu, rehearsing gpu-l4"),
        "SEED": ("1", "2"),
        "widget": ("2.0", "3.0"),
        "helper.py": ("20 bytes", "21 bytes"),
    }
    files = ["removed: dropped.txt", "changed: edited.txt", "added: new.txt"]
    assert found["inputs[0]"]["details"] == files
    assert "    -WIDTH = 8\n    +WIDTH = 16\n" in kinetic_cli(f"jobs diff {first} {second}")
    assert kinetic_cli(f"jobs diff {first} {first}") == "Nothing that was recorded differs.\n"

    for _ in range(2):
        assert kinetic_cli(f"jobs download --code {first} code") == "4 file(s) in code\n"
    assert {each.name for each in Path("code/source").iterdir()} == {
        "dag_file.py",
        "helper.py",
        "run.sh",
    }
    assert os.access("code/source/run.sh", os.X_OK)
    lines = Path("code/requirements.txt").read_text().splitlines()
    assert [line for line in lines if not line.startswith("#")] == ["widget==2.0"]
    assert "source/helper.py" in kinetic_cli(f"jobs download --code {second} code", fails=True)
    assert Path("code/source/helper.py").read_text() == "WIDTH = 8\nDEPTH = 2\n"


@pytest.mark.slow
def test_inputs_lead_to_the_jobs_that_made_them(jobs, kinetic_cli, tmp_path):
    own = tmp_path / "models" / "shared"
    default, default_model = ran(jobs, TRAINS)
    replaced, _ = ran(jobs, TRAINS, output_dir=own)
    other, _ = ran(jobs, TRAINS, kwargs={"name": "other.bin"}, output_dir=own)
    latest, model = ran(jobs, TRAINS, output_dir=own)
    kinetic_cli("jobs prune --older-than 0 --yes")
    (own / "by hand.txt").write_text("notes")
    (tmp_path / "link").symlink_to(own)
    inputs = {
        "default": Data(Path(default_model).parent),
        "plain": default_model,
        "file": Data(model),
        "plain own": f"--model={own}/best/other.bin",
        "whole": Data(own),
        "above": Data(own.parent),
        "linked": Data(tmp_path / "link/best/model.bin"),
        "by hand": Data(own / "by hand.txt"),
        "no input": str(tmp_path),
    }
    job_id, _ = ran(jobs, TRAINS, kwargs={"config": inputs})
    assert makers(jobs, job_id) == {
        "config.default": [default],
        "config.plain": [default],
        "config.file": [latest],
        "config.plain own": [other],
        "config.whole": [latest, other],
        "config.above": [latest, other],
        "config.linked": [latest],
        "config.by hand": [],
    }
    assert replaced not in json.dumps(recorded(jobs, job_id))


@pytest.mark.slow
@pytest.mark.full_size
def test_makers_are_found_in_a_bucket_unless_someone_else_replaced_the_file(
    jobs, minio, monkeypatch
):
    monkeypatch.setenv("AIRFLOW_CONN_MINIO", json.dumps(minio.connection()))
    jobs.connection |= {"store": "s3://jobs/makers", "aws_conn_id": "minio"}
    maker, model = ran(jobs, TRAINS, output_dir="s3://models/makers/a")
    taker, _ = ran(jobs, TRAINS, model)
    assert makers(jobs, taker) == {"inputs[0]": [maker]}
    time.sleep(3)
    jobs.client.stores.open("s3://models").write("makers/a/best/model.bin", b"by hand")
    assert makers(jobs, ran(jobs, TRAINS, Data(model))[0]) == {"inputs[0]": []}


@pytest.mark.slow
def test_cache_hit_leads_to_its_origin_and_a_resumed_job_to_its_start(jobs, kinetic_cli):
    source = TRAINS.replace("mkdir()", "mkdir(exist_ok=True)")
    (origin, _), (hit, _) = (ran(jobs, source, 7, cache=True) for _ in range(2))
    resumed, _ = ran(jobs, source, resume_from=origin)
    kinetic_cli("jobs prune --older-than 0 --yes")
    (facts,) = kinetic_cli(f"jobs provenance {hit} -o json")
    assert (facts["job_id"], facts["arguments"]["inputs[0]"]) == (origin, "7")
    assert facts["notes"] == [f"{hit} was a cache hit. Its result is that of {origin}."]
    assert f"resumed from  the outputs of {origin}\n" in kinetic_cli(f"jobs provenance {resumed}")


@pytest.mark.slow
def test_retry_names_the_code_that_made_its_commit_and_an_ignored_dag_file_is_kept(
    jobs, kinetic_cli
):
    source = """
        import airflow_provider_kinetic as kinetic
        def main():
            (kinetic.output_dir() / "step").write_text("1")
            kinetic.commit()
            return tpyo
    """
    identity = new_identity()
    job = jobs.start(source, identity=identity)
    with pytest.raises(RemoteError):
        jobs.result(job)
    before = recorded(jobs, job.files.job_id)
    jobs.write(".kineticignore", "dag_file.py\n")
    second_try = dataclasses.replace(identity, try_number=2)
    jobs.result(retry := jobs.start(source.replace("tpyo", "1"), identity=second_try))
    after = recorded(jobs, retry.files.job_id)
    assert (before["state"], after["state"]) == ("failed", "success")
    assert after["earlier_code"] == [before["code"]]
    kinetic_cli(f"jobs download --code {retry.files.job_id} code")
    assert "return 1" in Path("code/source/dag_file.py").read_text()


@pytest.mark.slow
def test_notebooks_function_is_kept_without_its_secret(jobs, kinetic_cli, monkeypatch):
    monkeypatch.chdir(jobs.bundle)
    cell = "def train(rate, api_key='hunter-0123'):\n    return rate\n"
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(True), "<cell>"))
    exec(compile(cell, "<cell>", "exec"), notebook := {"__name__": "notebook"})
    job = kinetic.run(notebook["train"]).run_async(0.5)
    assert job.result() == 0.5
    (facts,) = kinetic_cli(f"jobs provenance {job.job_id} -o json")
    assert facts["owner"] == {"script": "interactive", "function": "train"}
    assert facts["arguments"] == {"rate": "0.5", "api_key": "***"}
    kinetic_cli(f"jobs download --code {job.job_id} code")
    assert Path("code/source/interactive.py").read_text() == cell.replace("hunter-0123", "***")


@pytest.mark.slow
def test_command_is_recorded_without_its_secrets_and_prints_as_text(jobs, kinetic_cli, tmp_path):
    jobs.variables["key"] = "from-a-variable"
    jobs.variables["other"] = "cGFzc3dvcmQ="
    words = ["true", "--lr", "0.1", "--api-key", "hunter-01=", "db.password=abc", "\x1b[2J"]
    words += ["--url", "https://me:hunter-02@host/x", "--note", "is from-a-variable"]
    words += ["--num-key-value-heads", "8", "--text-key", "text", "--from", "/text/a"]
    words += ["cGFzc3dvcmQ="]
    request = jobs.request(
        print, env_vars={each: SecretRef.variable(each) for each in jobs.variables}
    )
    call = CommandCall(words=words, bundle_root=jobs.bundle, base_dir=jobs.bundle)
    job = jobs.client.job(request.identity.job_id())
    asyncio.run(jobs.client.start(job, dataclasses.replace(request, call=call), print))
    jobs.result(job)
    facts = recorded(jobs, job.files.job_id)
    assert " ".join(facts["command"]) == (
        "true --lr 0.1 --api-key *** db.password=*** \x1b[2J --url https://me:***@host/x "
        "--note is *** --num-key-value-heads 8 --text-key *** --from /text/a ***"
    )
    assert (facts["arguments"]["lr"], facts["arguments"]["api_key"]) == ('"0.1"', "***")
    assert facts["variables"]["key"] == "*** from SecretRef.variable('key')"
    stored = bytes_under(tmp_path / "store")
    assert [each for each in (b"hunter-0", b"from-a-variable", b"cGFzc3") if each in stored] == []
    assert "\x1b" not in kinetic_cli(f"jobs provenance {job.files.job_id}")


@pytest.mark.slow
def test_only_files_that_are_sent_make_a_commit_differ(tmp_path):
    names = ["dags/same.py", "dags/é d.py", "dags/gone.py", "dags/unsent.csv", "other/x.py"]
    for path in map(tmp_path.joinpath, [*names, ".gitignore"]):
        path.parent.mkdir(exist_ok=True)
        path.write_text("local/\n")
    dags = tmp_path / "dags"
    run_git(tmp_path, "init", "-q")
    assert git.state(dags, [dags / "same.py"]) == (None, None)
    commit = commit_all(tmp_path)
    sent = [dags / name for name in ("same.py", "é d.py", "local/ignored.py", "new/added.py")]
    for path in (*sent[1:], dags / "unsent.csv", tmp_path / "other/x.py"):
        path.parent.mkdir(exist_ok=True)
        path.write_text("changed")
    (dags / "gone.py").unlink()
    changed = ["dags/gone.py", "dags/local/ignored.py", "dags/new/added.py", "dags/é d.py"]
    assert git.state(dags, sent) == (commit, changed)
    for untracked in (dags / "local/deep", dags / "new/deep"):
        untracked.mkdir()
        (untracked / "dag.py").touch()
        assert git.state(untracked, [untracked / "dag.py"]) == (None, None)


@pytest.mark.slow
def test_worker_without_git_takes_the_commit_from_git_syncs_folder(tmp_path, monkeypatch):
    commit = commit_all((tmp_path / "bundle/dag.py").write_text("") or tmp_path / "bundle")
    run_git(tmp_path / "bundle", "worktree", "add", "-q", "--detach", tmp_path / commit)
    monkeypatch.setenv("PATH", "")
    assert git.state(tmp_path / commit, []) == (commit, None)
    assert git.state(tmp_path / "bundle", []) == (None, None)


def described(value):
    return arguments.describe("x", arguments.flatten("x", value, {}), str)


def test_objects_are_described_by_their_leaves_and_never_by_their_own_repr(monkeypatch):
    @dataclasses.dataclass(slots=True)
    class Model:
        num_key_value_heads: int
        kind: enum.Enum

    class Login(BaseModel):
        user: str
        pw: SecretStr

    class Hostile:
        __slots__ = ()

        def __getattr__(self, name):
            raise RuntimeError(name)

    monkeypatch.setenv("PW", "hunter")
    loop = []
    loop.append(loop)
    texts = described(
        argparse.Namespace(
            model=Model(8, enum.Enum("Kind", "small")["small"]),
            login=Login(user="me", pw="hunter"),
            hydra=OmegaConf.create({"pw": "${oc.env:PW}"}),
            secrets={"db": {"pw": "hunter"}, "password": 1234},
            tags={"b", "a"},
            rate=np.float32(0.5),
            hostile=Hostile(),
            loop=loop,
        )
    )
    del texts[next(name for name in texts if name.startswith("x.loop"))]
    assert texts == {
        "x": "<Namespace>",
        "x.model": "<Model>",
        "x.login": "<Login>",
        "x.model.num_key_value_heads": "8",
        "x.model.kind": "Kind.small",
        "x.login.user": '"me"',
        "x.login.pw": "<SecretStr, not recorded>",
        "x.hydra.pw": '"${oc.env:PW}"',
        "x.secrets.db.pw": "***",
        "x.secrets.password": "***",
        "x.tags[0]": '"a"',
        "x.tags[1]": '"b"',
        "x.rate": "0.5",
        "x.hostile": "<Hostile, not recorded>",
    }


@pytest.mark.parametrize(
    "make", [lambda n: [0] * 5000 + [n], lambda n: "a" * 5000 + str(n), lambda n: np.full(5000, n)]
)
def test_large_argument_is_short_and_still_differs_by_its_end(make):
    assert described(make(1)) == described(make(1)) != described(make(2))
    assert len(json.dumps(described(make(1)))) < 5000


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a1 "', max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=2), inner),
    max_leaves=6,
)


@given(JSON, JSON)
def test_values_have_the_same_description_only_if_they_are_equal(a, b):
    are_equal = json.dumps(a, sort_keys=True) == json.dumps(b, sort_keys=True)
    assert (described(a) == described(b)) == are_equal


def test_job_of_an_earlier_release_shows_what_its_records_have(kinetic_cli, tmp_path):
    for each in ("format-1", "format-2"):
        shutil.copytree(FIXTURES / each / "store", tmp_path / "store", dirs_exist_ok=True)
    old, newer = "job-00000000000000a1", "job-00000000000000d4"
    (facts,) = kinetic_cli(f"jobs provenance {newer} -o json")
    assert (facts["state"], facts["packages"]) == ("failed", None)
    assert "of an earlier release" in facts["notes"][0]
    assert "hardware: cpu -> cpu, 2 hosts" in kinetic_cli(f"jobs diff {old} {newer}")
    assert "an earlier release ran it" in kinetic_cli(f"jobs download --code {old}", fails=True)
    assert "no longer in" in kinetic_cli(f"jobs download --code {newer}", fails=True)

    def store_code(name):
        with zipfile.ZipFile(path := tmp_path / "code.zip", "w") as archive:
            archive.writestr(name, "pass")
        key = f"sources/{sha256(path.read_bytes()).hexdigest()}.zip"
        (tmp_path / "store/sources").mkdir(exist_ok=True)
        path.rename(tmp_path / "store" / key)
        (use,) = (uses := tmp_path / "store/jobs" / newer / "uses").glob("sources/*")
        use.rename(uses / key)

    store_code("dag.py")
    kinetic_cli(f"jobs download --code {newer}")
    assert (tmp_path / f"{newer}-code/source/dag.py").read_text() == "pass"
    store_code("../../outside.py")
    assert "leaves its folder" in kinetic_cli(f"jobs download --code {newer}", fails=True)
    shutil.rmtree(tmp_path / "store/jobs")
    assert "only the outputs are left" in kinetic_cli(f"jobs provenance {newer}", fails=True)
    assert "There is no job '../x'" in kinetic_cli("jobs provenance ../x", fails=True)


@pytest.mark.slow
def test_command_ends_quietly_when_its_reader_has_gone(jobs, kinetic_cli):
    job_id, _ = ran(jobs, "def main(): pass")
    command = [sys.executable, "-m", "airflow_provider_kinetic", "jobs", "provenance", job_id]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert b"BrokenPipe" not in process.stderr.read()
    assert process.returncode == 141
