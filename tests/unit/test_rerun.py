"""`jobs rerun`, on real local jobs."""

import json
import linecache
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import airflow_provider_kinetic as kinetic
from airflow_provider_kinetic import Data, SecretRef
from airflow_provider_kinetic.core.payload.call.packing import CommandCall
from airflow_provider_kinetic.exceptions import RemoteError
from tests.jobs import build_wheel, bytes_under, new_record
from tests.retention import add_asset_event, connect, tables  # noqa: F401

pytestmark = pytest.mark.slow

SAVES = """
    import airflow_provider_kinetic as kinetic
    def main(text):
        (kinetic.output_dir() / "model").write_text(text)
        return kinetic.output_dir()
"""


@pytest.fixture
def rerun(jobs, kinetic_cli, monkeypatch):
    """Rerun a job, and return the folder of the new job's outputs."""

    def run(job_id, flags="--yes"):
        connect(jobs, monkeypatch)
        said = kinetic_cli(f"jobs rerun {job_id} {flags}")
        new_id, folder = re.search(r"(job-\w+) has succeeded; outputs: (.+)", said).groups()
        assert new_id != job_id
        assert folder == f"{jobs.folder}/store/outputs/{new_id}"
        return Path(folder)

    connect(jobs, monkeypatch)
    return run


def finished(jobs, *args, **options):
    jobs.result(job := jobs.start(*args, **options))
    return job.files.job_id


@pytest.mark.usefixtures("tables")
def test_promoted_model_is_made_again_with_no_checkout_after_a_prune(
    jobs, index, rerun, kinetic_cli
):
    source = """
        import os, random
        import airflow_provider_kinetic as kinetic
        os.environ["FLAVOUR"] = "plain"
        def main(base, seed):
            import helper, widget
            parts = [open(f"{base}/model").read(), widget.VERSION, helper.NAME]
            parts.append(open("a.txt").read())
            parts += [os.environ["FLAVOUR"], os.environ["STEPS"], random.Random(seed).random()]
            (kinetic.output_dir() / "model").write_text(" ".join(map(str, parts)))
    """
    jobs.write("helper.py", "NAME = 'helper'")
    jobs.write("a.txt", "file")
    base, unused = jobs.run(SAVES, "base"), jobs.run(SAVES, "unused")
    options = {"requirements": ["widget"], "env_vars": {"STEPS": 4 * 25}}
    promoted = finished(jobs, source, Data(base), 1, **options)
    add_asset_event({"job_id": promoted})
    shutil.rmtree(jobs.bundle)
    build_wheel(index, "widget", "3.0")
    shutil.rmtree(jobs.folder / "cache")
    kinetic_cli("jobs prune --older-than 0 --outputs --yes")
    assert not Path(unused).exists()
    again = rerun(promoted)
    assert (again / "model").read_text() == "base 2.0 helper file plain 100 0.13436424411240122"
    assert kinetic_cli(f"jobs provenance {again.name} -o json")[0]["rerun_of"] == promoted


def test_cache_hit_reruns_its_origin_after_a_prune_and_spares_its_output_dir(
    jobs, rerun, kinetic_cli, tmp_path
):
    options = {"cache": True, "output_dir": tmp_path / "own"}
    origin, hit = (finished(jobs, SAVES, "weights", **options) for _ in range(2))
    kinetic_cli("jobs prune --older-than 0 --yes")
    assert not jobs.client.store.list("jobs")
    (tmp_path / "own/model").write_text("the user's")
    assert f"Run {origin} (main) again" in kinetic_cli(f"jobs rerun {hit} --dry-run")
    again = rerun(hit)
    assert (again / "model").read_text() == "weights"
    assert (tmp_path / "own/model").read_text() == "the user's"
    assert (rerun(again.name) / "model").read_text() == "weights"


def test_command_runs_again(jobs, rerun, monkeypatch):
    jobs.write("train.py", "import sys; open('out/model', 'w').write(sys.argv[1])")
    words = ["python", "train.py", "weights"]
    call = CommandCall(words=words, outputs="out", bundle_root=jobs.bundle, base_dir=jobs.bundle)
    request = replace(jobs.request("def main(): pass"), call=call)
    monkeypatch.setattr(jobs, "request", lambda _: request)
    job_id = finished(jobs, None)
    shutil.rmtree(jobs.bundle)
    assert (rerun(job_id) / "model").read_text() == "weights"


def test_secrets_stay_out_of_the_store_and_are_asked_for(jobs, rerun, kinetic_cli, monkeypatch):
    source = """
        import os
        import airflow_provider_kinetic as kinetic
        def main(api_key, pin, sort_key="val_loss"):
            import dotenv
            got = [api_key, pin["password"], sort_key, dotenv.dotenv_values(".env")["DB"]]
            got += [os.environ[name] for name in ("HOOK", "HF_TOKEN")]
            (kinetic.output_dir() / "model").write_text(" ".join(got))
    """
    jobs.write(".env", "DB=dotenv-hush")
    jobs.variables["hub"] = "variable-hush"
    env_vars = {"HOOK": "ordinary-name-hush", "HF_TOKEN": SecretRef.variable("hub")}
    job_id = finished(jobs, source, "argument-hush", {"password": "73914"}, env_vars=env_vars)
    provenance = bytes_under(jobs.folder / "store/provenance" / job_id)
    assert b"hush" not in provenance
    assert b'"73914"' not in provenance

    assert "names no Variable" in kinetic_cli(f"jobs rerun {job_id} --yes", fails=True)
    monkeypatch.setenv("AIRFLOW_VAR_HUB", "rotated")
    monkeypatch.setenv("HOOK", "from-the-shell")
    said = kinetic_cli(f"jobs rerun {job_id} --yes", fails=True)
    assert set(re.findall(r"--env (\w+)", said)) == {"API_KEY", "PASSWORD", "DOTENV", "HOOK"}
    flags = "--env HOOK --env PASSWORD=11111 --env DOTENV=DB=other --env API_KEY="
    assert "13 bytes" in kinetic_cli(f"jobs rerun {job_id} {flags}short --yes", fails=True)
    flags += "another-value"
    said = kinetic_cli(f"jobs rerun {job_id} {flags} --yes", fails=True)
    assert "leave out --yes:\n  - It gets HF_TOKEN from SecretRef.variable('hub')" in said
    assert "is only for" in kinetic_cli(f"jobs rerun {job_id} {flags} --env HOME", fails=True)
    assert jobs.client.store.folders("jobs") == {job_id}

    monkeypatch.setattr("builtins.input", lambda _: "y")
    again = rerun(job_id, flags)
    expected = "another-value 11111 val_loss other from-the-shell rotated"
    assert (again / "model").read_text() == expected
    assert b"another-value" not in bytes_under(jobs.folder / "store/provenance")


def test_what_the_code_spells_out_or_fills_in_is_not_asked_for(jobs, rerun):
    source = """
        import os
        def connect(token):
            one = f"postgresql://app:{os.environ['PW']}@localhost/db?token={token}"
            two = "https://app:written-out-0123456789abcdef@hub.invalid"
            return one, two, "postgres://app:"+os.environ["PW"]+"@localhost/db"
        def main():
            return connect.__name__
    """
    assert rerun(finished(jobs, source)).is_dir()


def test_what_a_notebook_fills_in_is_not_asked_for(jobs, rerun, monkeypatch):
    monkeypatch.chdir(jobs.bundle)
    cell = 'def url(login):\n    return f"https://app:{login}@hub.invalid"\n'
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, cell.splitlines(True), "<cell>"))
    exec(compile(cell, "<cell>", "exec"), notebook := {"__name__": "notebook"})
    job = kinetic.run(notebook["url"]).run_async("me")
    job.result()
    assert rerun(job.job_id).is_dir()


def test_url_of_a_requirement_is_stored_only_if_it_can_hold_no_secret(jobs):
    lines = [
        "--index-url https://me:hush@127.0.0.1:1/simple",
        "--extra-index-url https://127.0.0.1:1/hush-in-the-path/simple",
        "--find-links https://127.0.0.1:1/written",
        "widget",
    ]
    jobs.connection["env"] = {"UV_OFFLINE": "1"}
    job = jobs.start("def main(): 'https://127.0.0.1:1/written'", requirements=lines)
    stored = job.files.store.read(f"provenance/{job.files.job_id}/submission.json").decode()
    assert "hush" not in stored
    assert all(text in stored for text in ("<withheld URL>", "<withheld URL_2>", ":1/written"))


def test_input_that_has_changed_or_is_gone_is_named_before_the_start(jobs, rerun, kinetic_cli):
    (corpus := jobs.folder / "corpus").mkdir()
    (corpus / "a.txt").write_text("first")
    job_id = finished(jobs, "def main(corpus): pass", Data(corpus))
    (corpus / "a.txt").write_text("other")
    said = kinetic_cli(f"jobs rerun {job_id} --yes", fails=True)
    assert f"{corpus}/a.txt has changed or is gone" in said
    shutil.rmtree(corpus)
    shutil.rmtree(jobs.folder / "store/sources")
    said = kinetic_cli(f"jobs rerun {job_id} --yes", fails=True)
    assert f"{corpus}/a.txt has changed or is gone" in said
    assert "Its code is gone" in said
    assert jobs.client.store.folders("jobs") == {job_id}


def test_resumed_job_starts_from_the_same_commit_which_prune_keeps(jobs, rerun, kinetic_cli):
    source = """
        import airflow_provider_kinetic as kinetic
        def main(step):
            with (kinetic.output_dir() / "model").open("a") as file:
                file.write(step)
            kinetic.commit()
            assert step == "b"
    """
    failed = jobs.start(source, "a")
    with pytest.raises(RemoteError):
        jobs.result(failed)
    job_id = finished(jobs, source, "b", resume_from=failed.files.job_id)
    kinetic_cli("jobs prune --older-than 0 --yes")
    assert (rerun(job_id) / "model").read_text() == "ab"
    shutil.rmtree(jobs.folder / "store" / failed.files.prefix)
    shutil.rmtree(failed.files.default_output_uri)
    said = kinetic_cli(f"jobs rerun {job_id} --yes", fails=True)
    assert f"commit 1 of {failed.files.job_id}, which has changed or is gone" in said


def test_what_a_job_could_rewrite_chooses_nothing_unseen(jobs, rerun, kinetic_cli, tmp_path):
    job_id = finished(jobs, SAVES, "weights")
    path = jobs.folder / f"store/provenance/{job_id}/submission.json"
    stored = json.loads(path.read_text())

    def answer(**changes):
        path.write_text(json.dumps(stored | changes))
        return kinetic_cli(f"jobs rerun {job_id} --yes", fails=True)

    pod = {"spec": {"serviceAccountName": "admin\x1b[2K"}}
    said = answer(options=stored["options"] | {"pod_override": pod})
    assert ("leave out --yes" in said, "admin" in said, "\x1b" in said) == (True, True, False)
    said = answer(references={"X": ["kubernetes", ["database", "password"]]})
    assert "It gets X from SecretRef.kubernetes('database', 'password')" in said
    assert "is damaged" in answer(references={"X": ["masked_values", []]})
    assert "--env HOME" in answer(withheld={"HOME": "a variable"})
    assert "ran on a cluster" in answer(launch=stored["launch"] | {"has_container": True})

    elsewhere = str(tmp_path / "elsewhere")
    stored["launch"] |= {"output_uri": elsewhere, "store": elsewhere, "job_id": job_id}
    stored["options"] |= {"output_dir": elsewhere, "namespace": "other"}
    path.write_text(json.dumps(stored))
    assert (rerun(job_id) / "model").read_text() == "weights"
    assert not Path(elsewhere).exists()


def test_job_of_an_earlier_release_or_no_job_is_explained(jobs, rerun, kinetic_cli):
    jobs.client.job("job-1").files.write_record(new_record())
    assert "an earlier release ran it" in kinetic_cli("jobs rerun job-1", fails=True)
    for command in ("rerun", "keep"):
        for job_id in ("job-2", "../jobs"):
            assert "There is no job" in kinetic_cli(f"jobs {command} {job_id}", fails=True)


def test_script_runs_again_and_its_result_can_be_read(jobs, rerun):
    handle = kinetic.run()(jobs.load("def main(n): return n * 1j")).run_async(2)
    handle.result()
    assert kinetic.attach(rerun(handle.job_id).name).result() == 2j


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="The stored call has its bytecode.")
def test_job_that_the_first_release_with_reruns_stored_runs_again(jobs, rerun):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2/rerun", jobs.folder / "store")
    (job_id,) = jobs.client.store.folders("provenance")
    assert (rerun(job_id) / "model").read_text() == "Settings(steps=3) 6 plain"
