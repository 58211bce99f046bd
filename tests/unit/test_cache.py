"""Hits and misses of real local jobs. Each run of the function adds a line to a file."""

import asyncio
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

from airflow_provider_kinetic import Data
from airflow_provider_kinetic.core.cache import lease
from airflow_provider_kinetic.core.cache.entry import CacheEntry, entry_key
from airflow_provider_kinetic.core.cache.lease import DuplicateCall
from airflow_provider_kinetic.exceptions import ConfigurationError, RemoteError
from dev.stack import wait_for
from tests.jobs import new_identity

pytestmark = pytest.mark.slow

TRAIN = """
    import os, time
    import airflow_provider_kinetic as kinetic
    def tokenize(text): return text.{method}()
    def main(text):
        runs, gate = os.environ["RUNS"], os.environ["GATE"]
        with open(runs, "a") as file:
            file.write("run\\n")
        (model := kinetic.output_dir() / "model").write_text(tokenize(text))
        kinetic.commit()
        while gate and not os.path.exists(gate):
            time.sleep(0.05)
        assert not os.path.exists(runs + ".fails")
        kinetic.log_metrics(loss=0.5)
        return model
"""


class Trainer:
    def __init__(self, jobs):
        self.jobs, self.file = jobs, jobs.folder / "runs"

    @property
    def runs(self):
        return len(self.file.read_text().split())

    @property
    def note(self):
        return [note for note in self.jobs.notes if note.startswith("Cache ")][-1]

    def variables(self, gate=""):
        return {"RUNS": str(self.file), "GATE": gate}

    def start(self, method="upper", cache=True, other_code="", **options):
        source = f"{TRAIN.format(method=method)}    {other_code}"
        return self.jobs.start(source, "Text", cache=cache, env_vars=self.variables(), **options)

    def run(self, **options):
        return self.jobs.result(self.start(**options))


@pytest.fixture
def trainer(jobs):
    return Trainer(jobs)


def test_hit_gives_the_same_result_and_metrics_and_a_miss_says_why(trainer, jobs):
    first = trainer.start(identity=new_identity(owner={"dag_id": "d", "run_id": "monday"}))
    model = jobs.result(first)
    assert trainer.note == "Cache miss; the cache has no earlier call of this task"
    tuesday = new_identity(owner={"dag_id": "d", "run_id": "tuesday"})
    second = trainer.start(identity=tuesday, other_code="def unrelated(): pass")
    assert (jobs.result(second), trainer.runs) == (model, 1)
    assert f"reused the result of {first.files.job_id}" in trainer.note
    assert "in the run monday" in trainer.note
    report = jobs.report(second)
    assert (report.last_values, report.last.final_summary.outputs) == ({"loss": 0.5}, {"model": 4})

    changed = trainer.run(method="lower", identity=new_identity(owner={"dag_id": "d"}))
    assert trainer.note == "Cache miss; ran again: `tokenize` changed"
    assert (Path(changed).read_text(), trainer.run(), trainer.runs) == ("text", model, 2)


@pytest.mark.parametrize(
    ("damage", "expected"),
    [(Path.unlink, "is gone"), (lambda path: path.write_text("same"), "was overwritten")],
)
def test_outputs_that_changed_are_a_miss(trainer, jobs, damage, expected):
    first = trainer.start()
    damage(Path(jobs.result(first)))
    jobs.result(first)  # A late watcher must not enter the damaged files.
    assert (Path(trainer.run()).read_text(), trainer.runs) == ("TEXT", 2)
    assert trainer.note.endswith(f"model of {first.files.job_id}'s outputs {expected}")


def test_file_that_another_job_replaced_before_the_first_was_collected_is_a_miss(trainer, jobs):
    (shared := jobs.folder / "shared").mkdir()
    (shared / "model").write_text("older")
    (shared / "notes").write_text("another job's")
    first = trainer.start(output_dir=shared)
    wait_for("the first job's result", lambda: first.files.result(1, 0))
    trainer.run(method="lower", cache=False, output_dir=shared)
    jobs.result(first)
    last = trainer.start(output_dir=shared)
    assert (Path(jobs.result(last)).read_text(), trainer.runs) == ("TEXT", 3)
    entry = last.files.read(CacheEntry, entry_key(last.files.latest_record().cache_key))
    assert list(entry.outputs) == ["model"]
    (shared / "notes").unlink()
    assert (Path(trainer.run(output_dir=shared)).read_text(), trainer.runs) == ("TEXT", 3)


def test_outputs_with_links_are_cached(jobs):
    source = """
        import airflow_provider_kinetic as kinetic
        def main():
            (step := kinetic.output_dir() / "step-1").mkdir()
            (step / "model").write_text("weights")
            (kinetic.output_dir() / "latest").symlink_to("step-1")
            (kinetic.output_dir() / "best").symlink_to("step-1/model")
    """
    jobs.run(source, cache=True)
    assert jobs.start(source, cache=True).files.latest_record().origin


@pytest.mark.parametrize("home", ["dag_file", "other_dag"])
def test_dag_file_counts_as_a_whole_if_a_loaded_model_names_it(jobs, tmp_path, monkeypatch, home):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    main = "import pickle\ndef main(path): return pickle.load(open(path, 'rb'))()\n"
    pickled = f"cairflow_provider_kinetic.dag_files.{home}\npredict\n."
    (model := tmp_path / "model").write_text(pickled)

    def run(prediction):
        texts = {"dag_file": main, "other_dag": "from airflow.sdk import DAG\n"}
        texts[home] += f"VALUE = {prediction}\ndef predict(): return VALUE"
        jobs.write("other_dag.py", texts["other_dag"])
        return jobs.run(texts["dag_file"], Data(model), cache=True), Trainer(jobs).note

    assert run(1)[0] == 1
    jobs.write("third_dag.py", "from airflow.sdk import DAG")
    assert run(1)[1].startswith("Cache hit")
    assert run(2) == (2, f"Cache miss; ran again: the file {home}.py changed")


@pytest.mark.parametrize("place", ["local", "bucket"])
def test_input_that_changed_under_the_job_gives_no_entry(jobs, tmp_path, request, place):
    """The job gets Tuesday's table, though the key's and the next call's are both Monday's."""
    source, write = tmp_path / "table", (tmp_path / "table").write_text
    if place == "bucket":
        minio, source = request.getfixturevalue("minio"), "s3://models/changing/table"
        for name, value in minio.env.items():
            request.getfixturevalue("monkeypatch").setenv(name, value)

        def write(text):
            minio.boto().put_object(Bucket="models", Key="changing/table", Body=text)

    def note(text):
        jobs.notes.append(text)
        if text.startswith("Cache miss"):
            write("tuesday")

    read = "def main(path): return open(path).read()"
    write("monday")
    first = jobs.request(read, Data(source), cache=True)
    jobs.started.append(job := jobs.client.job(first.identity.job_id()))
    asyncio.run(jobs.client.start(job, first, note))
    wait_for("the first job's result", lambda: job.files.result(1, 0))
    write("monday")
    assert jobs.result(job) == "tuesday"
    assert any(f"not cached, as {source} has changed" in each for each in jobs.notes)
    assert jobs.run(read, Data(source), cache=True) == "monday"


def test_job_gets_the_files_that_its_key_was_made_of(jobs):
    def note(text):
        if text.startswith("Cache miss"):
            jobs.write("table.txt", "tuesday")

    read = "def main(): return open('table.txt').read()"
    jobs.write("table.txt", "monday")
    first = jobs.request(read, cache=True)
    jobs.started.append(job := jobs.client.job(first.identity.job_id()))
    asyncio.run(jobs.client.start(job, first, note))
    assert (jobs.result(job), jobs.run(read, cache=True)) == ("monday", "tuesday")


def test_old_entry_is_a_miss_and_a_refresh_replaces_it(trainer, jobs, monkeypatch):
    trainer.run()
    second = trainer.run(cache=timedelta(milliseconds=1))
    assert "is older than 0:00:00.001" in trainer.note
    assert trainer.run(cache=timedelta(hours=1)) == second
    with monkeypatch.context() as patch:
        plain = jobs.request
        patch.setattr(
            jobs,
            "request",
            lambda *a, **k: dataclasses.replace(plain(*a, **k), refreshes_cache=True),
        )
        third = trainer.run()
    assert trainer.note.endswith("the task was cleared")
    assert (trainer.run(), third != second, trainer.runs) == (third, True, 3)


@pytest.mark.parametrize("first_fails", [False, True])
def test_identical_calls_at_the_same_time_run_once(trainer, jobs, tmp_path, first_fails):
    gate, client = str(tmp_path / "gate"), jobs.client
    source = TRAIN.format(method="upper")
    variables = trainer.variables(gate)
    requests = [jobs.request(source, "Text", cache=True, env_vars=variables) for _ in range(4)]
    handles = [client.job(request.identity.job_id()) for request in requests]
    jobs.started += handles

    async def start_all():
        pairs = zip(handles, requests, strict=True)
        starts = (client.start(*pair, print, may_wait=False) for pair in pairs)
        return await asyncio.gather(*starts, return_exceptions=True)

    async def follow(job, request):
        await client.start(job, request, print)
        return (await job.wait(jobs.listener, None)).value

    started = asyncio.run(start_all())
    (leader,) = (n for n, each in enumerate(started) if not isinstance(each, DuplicateCall))
    others = [n for n in range(4) if n != leader]
    assert {started[n].job_id for n in others} == {handles[leader].files.job_id}
    if first_fails:
        while not trainer.file.exists():
            time.sleep(0.05)
        asyncio.run(handles[leader].stop())
    Path(gate).touch()
    with ThreadPoolExecutor(1) as pool:  # Nobody watches the first job.
        values = list(pool.map(lambda n: asyncio.run(follow(handles[n], requests[n])), others))
    assert (len(set(values)), trainer.runs) == (1, 2 if first_fails else 1)
    assert Path(values[0]).read_text() == "TEXT"


def test_call_that_cannot_be_submitted_holds_up_no_other(trainer, jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "SUBMIT_SECONDS", 3600)
    for _ in range(2):
        with pytest.raises(ConfigurationError, match="cannot write to"):
            trainer.start(output_dir="ftp://host/models")
    assert not any(note.startswith("Waiting") for note in jobs.notes)


def test_failure_is_not_cached_nor_a_result_from_other_codes_checkpoint(trainer, jobs):
    (fails := Path(f"{trainer.file}.fails")).touch()
    task = new_identity()
    with pytest.raises(RemoteError):
        trainer.run(identity=task)
    fails.unlink()
    trainer.run(method="lower", identity=dataclasses.replace(task, try_number=2))
    assert trainer.note.endswith("it resumes another call's checkpoint, so it is not cached")
    trainer.run(method="lower")
    assert (trainer.note.endswith("left no result"), trainer.runs) == (True, 3)


def test_call_without_a_key_runs_and_says_why(jobs, tmp_path):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables" / "gone").symlink_to("nowhere")
    job = jobs.start("def main(folder): return 7", tmp_path / "tables", cache=True)
    assert (jobs.result(job), job.files.latest_record().cache_key) == (7, None)
    assert f"ran again: Airflow cannot see if {tmp_path}/tables changed" in Trainer(jobs).note


def test_task_that_ran_under_the_earlier_rules_says_so(trainer, jobs):
    trainer.run()
    (last_key,) = (jobs.folder / "store").rglob("last-key.json")
    last_key.write_text('{"version": 1, "parts": {"`main`": "0"}}')
    trainer.run(method="lower")
    assert trainer.note.endswith("compares calls by other rules")
